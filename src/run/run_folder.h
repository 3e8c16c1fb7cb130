#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "comm/socket.h"
#include "run/checkpoint.h"
#include "run/config.h"
#include "run/files.h"
#include "run/folder_lock.h"

namespace cohort::run {

/// The files of one run. While this object lives, no other run can take the folder. Other files may
/// lie there too, such as a job's log, and are left alone.
class RunFolder {
 public:
  /// Changes nothing yet. Throws std::invalid_argument unless the folder has none of a run's names,
  /// or holds a run that `config` can resume or that `fresh` sets aside.
  RunFolder(const Config& config, bool fresh);

  /// The newest, which was checked or written by this object.
  [[nodiscard]] const std::optional<Checkpoint>& checkpoint() const { return checkpoint_; }

  /// That of the run which goes on here, or else the config's.
  [[nodiscard]] policy::Rounding rounding() const { return rounding_; }

  /// Makes the folder, or takes it back to its checkpoint. Returns where an earlier run went.
  /// Each new checkpoint gets the model's `settings`.
  std::optional<std::filesystem::path> open(FileTexts settings);

  /// Where the folder is now.
  [[nodiscard]] std::filesystem::path path() const { return lock_ ? lock_->path() : output_; }

  /// A path that leads to the folder even after it is renamed, for this process and its children.
  [[nodiscard]] std::filesystem::path link() const { return lock_ ? lock_->link() : output_; }

  [[nodiscard]] std::filesystem::path log_file(const std::string& process) const;
  [[nodiscard]] std::filesystem::path checkpoint_folder(int64_t step) const;

  /// The step of the newest checkpoint that is on the disk now, or 0.
  [[nodiscard]] int64_t saved_step() const;

  /// The launcher's job that last opened the run.
  void note_job(const std::string& job) const;
  static std::string noted_job(const Config& config);

  /// Writes the files `address` and `key`, with which workers join.
  void advertise(const comm::Door& door) const;

  /// For the files of lines. cut_after() removes those of later steps.
  void append(const std::string& file, const std::string& lines) const;
  void cut_after(const std::string& file, int64_t step) const;

  /// Where the ranks put their shards.
  [[nodiscard]] std::filesystem::path saving_folder(int64_t step) const;

  /// Turns the saving folder into a checkpoint.
  void commit(const Position& position, const Inputs& inputs, std::vector<comm::Group> ahead,
              const std::vector<std::string>& shard_checksums);

  /// Deletes the checkpoints beyond `checkpoint.keep`, but only for a newer one that is known to be
  /// sound. The weights of `sound_version` have given finite logits.
  void prune(int64_t sound_version) const;

  /// Renames the checkpoints from that step on, so that no run resumes them. Returns their new
  /// paths.
  [[nodiscard]] std::vector<std::filesystem::path> set_aside_from(int64_t first_step) const;

  /// Writes model/ from the checkpoint, unless it is there.
  [[nodiscard]] std::filesystem::path save_model() const;

 private:
  void prepare_resume();
  void refuse_fewer_steps() const;
  void create();
  [[nodiscard]] std::filesystem::path set_run_aside() const;

  const Config& config_;
  std::filesystem::path output_;
  policy::Rounding rounding_;
  std::optional<FolderLock> lock_;
  bool replaces_run_ = false;
  std::optional<Checkpoint> checkpoint_;
  FileTexts settings_;
  std::optional<Scratch> scratch_;
};

}  // namespace cohort::run
