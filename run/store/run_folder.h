#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "base/files.h"
#include "run/config/config.h"
#include "run/store/checkpoint.h"
#include "run/store/folder_lock.h"

namespace cohort::run {

/// The output folder of one run. While this object lives, no other run can take the folder. Files
/// that are not the run's, such as a job's log, are left alone.
///
/// A resume has two stages, so that bad input changes nothing. The constructor only reads: it
/// verifies the newest checkpoint, and checks that the config may continue it. Once the model and
/// the data have loaded, open() rolls the folder back to that checkpoint: it deletes half-written
/// files, cuts later steps from the .jsonl files, and renames model/ unless the run is finished.
/// With `fresh`, or if there are steps but no checkpoint, it first moves the earlier run aside, to
/// a folder named *.old-N.
///
/// A checkpoint appears atomically. The ranks write their shards into saving_folder(). commit()
/// adds the other files and their checksums, syncs all to the disk, and only then renames the
/// folder to checkpoints/step_N.
class RunFolder {
 public:
  /// Changes nothing yet. Throws BadInput unless the folder has no file that a run would replace,
  /// or holds a run that `config` can resume or that `fresh` sets aside. A `resume_step`
  /// chooses another checkpoint than the newest.
  RunFolder(const Config& config, bool fresh, std::optional<int64_t> resume_step = {});

  /// The newest checkpoint, which this object has verified or written. Until a new branch is
  /// opened, that is its trunk's.
  [[nodiscard]] const std::optional<Checkpoint>& checkpoint() const { return checkpoint_; }

  /// Whether this launch begins a branch.
  [[nodiscard]] bool branches() const { return branches_; }

  /// The precision.rounding of the run being resumed, or else the config's.
  [[nodiscard]] policy::Rounding rounding() const { return rounding_; }

  /// Takes what each new checkpoint records, and changes nothing yet. Returns and throws as
  /// compare_inputs() does.
  std::vector<std::string> take_inputs(const Config& resolved, Inputs inputs);

  /// Then creates the folder, or rolls it back to its checkpoint. Returns where an earlier run was
  /// moved. Each new checkpoint gets the model's `settings`. `base_folder` holds the model that the
  /// run began with.
  std::optional<std::filesystem::path> open(FileTexts settings, std::filesystem::path base_folder);

  /// Where the folder is now.
  [[nodiscard]] std::filesystem::path path() const { return lock_ ? lock_->path() : output_; }

  /// A path that leads to the folder even after it is renamed, for this process and its children.
  [[nodiscard]] std::filesystem::path link() const { return lock_ ? lock_->link() : output_; }

  [[nodiscard]] std::filesystem::path log_file(const std::string& process) const;
  [[nodiscard]] std::filesystem::path checkpoint_folder(int64_t step) const;

  /// The step of the newest checkpoint that is on the disk now, or Config::first_step().
  [[nodiscard]] int64_t saved_step() const;
  [[nodiscard]] bool has_saved() const { return saved_step() > config_.first_step(); }

  /// Records the id of the launcher's job that has opened the run.
  void note_job(const std::string& job) const;
  /// The id that note_job() last recorded in the config's output folder, or "".
  static std::string noted_job(const Config& config);

  /// Writes the files `address` and `key`, with which workers join.
  void advertise(const std::string& address, const std::string& secret) const;

  /// Appends lines to one of the run's .jsonl files. Lines that cannot be written wait in memory
  /// for the next call or commit(), up to 1 GiB for each file.
  void append(const std::string& file, const std::string& lines);
  /// Records a warning for the report.
  void note_warning(int64_t step, const std::string& kind, const std::string& text);
  /// Removes the lines of steps after `step` from one of the run's .jsonl files.
  void cut_after(const std::string& file, int64_t step);

  /// Where the ranks put their shards.
  [[nodiscard]] std::filesystem::path saving_folder(int64_t step) const;

  /// Turns the saving folder into a checkpoint.
  void commit(const Position& position, std::vector<PrefetchedGroup> prefetched,
              std::string user_state, std::vector<std::string> shard_checksums);

  /// Writes checkpoint-N for the newest checkpoint, unless it is there.
  void save_for_trainer() const;

  /// A new place for shards that hold only the master weights.
  [[nodiscard]] std::filesystem::path masters_folder();
  void write_model_of_masters(const std::filesystem::path& masters,
                              const std::filesystem::path& folder) const;

  /// Frees the space of a save that has failed.
  void discard_save(int64_t step);
  /// Takes back a best step that could not be saved.
  void revert_best() { best_ = checkpoint_ ? checkpoint_->best : std::nullopt; }

  /// The best step so far, which the next checkpoint records.
  [[nodiscard]] const std::optional<Best>& best() const { return best_; }
  void set_best(const Best& best) { best_ = best; }

  /// What the warnings and the metrics remember of the steps so far, which the next checkpoint
  /// records too. Like best(), it starts anew if the rewards or the evaluation are not the
  /// checkpoint's, and its `comparable_after` is then that step.
  [[nodiscard]] const nlohmann::json& history() const { return history_; }
  void update_history(const nlohmann::json& fields) { history_.update(fields); }

  /// Brings best/ up to the newest checkpoint's best step, unless that is after `valid_version`. A
  /// model that was best by other scores is renamed to best.old-N.
  void save_best(int64_t valid_version) const;

  /// Deletes the oldest checkpoints beyond `checkpoint.keep`, each only if the next one is known to
  /// be valid. `valid_version` is the newest step whose weights have given finite logits. The best
  /// step's checkpoint is kept besides, and so are the warm-up's last, and those whose models other
  /// runs train with. One that has a checkpoint-N counts, but stays.
  void prune(int64_t valid_version) const;

  /// Renames the checkpoints from that step on, so that no run resumes them. Returns their new
  /// paths.
  [[nodiscard]] std::vector<std::filesystem::path> set_aside_from(int64_t first_step) const;

  /// Writes model/ from the checkpoint, unless it is there.
  [[nodiscard]] std::filesystem::path save_model() const;

 private:
  void prepare_resume(const Config& config, std::optional<int64_t> step);
  void refuse_fewer_steps(const Config& config) const;
  [[nodiscard]] int64_t comparable_after() const { return history_.value("comparable_after", 0); }
  void create();
  void write_waiting_lines();
  void begin_branch(const Checkpoint& trunk);
  void write_model(const Checkpoint& checkpoint, const std::filesystem::path& folder) const;
  [[nodiscard]] std::filesystem::path set_run_aside() const;

  std::filesystem::path output_;
  policy::Rounding rounding_;
  std::optional<FolderLock> lock_;
  bool replaces_run_ = false;
  std::optional<Checkpoint> checkpoint_;
  bool branches_ = false;
  int64_t failed_saves_ = 0;
  int64_t masters_folders_ = 0;
  std::optional<Best> best_;
  nlohmann::json history_ = nlohmann::json::object();
  std::map<std::string, std::string> waiting_lines_;  // by file
  // Set by take_inputs() and open().
  Config config_;
  Inputs inputs_;
  FileTexts settings_;
  std::filesystem::path base_folder_;
  std::optional<TemporaryFolder> scratch_;
};

}  // namespace cohort::run
