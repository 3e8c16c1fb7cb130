#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <optional>
#include <span>
#include <string>

#include "comm/socket.h"
#include "run/checkpoint.h"
#include "run/config.h"
#include "run/files.h"

namespace cohort::run {

/// The files of one run. While this object lives, no other run can take the folder.
class RunFolder {
 public:
  /// Changes nothing yet. Throws std::invalid_argument unless the folder is new or empty, or holds
  /// a run that `config` can resume or that `fresh` sets aside.
  RunFolder(const Config& config, bool fresh);

  /// The newest, which was checked or written by this object.
  [[nodiscard]] const std::optional<Checkpoint>& checkpoint() const { return checkpoint_; }

  /// That of the run which goes on here, or else the config's.
  [[nodiscard]] policy::Rounding rounding() const { return rounding_; }

  /// Makes the folder, or takes it back to its checkpoint. Returns where an earlier run went.
  std::optional<std::filesystem::path> open();

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] std::filesystem::path log_file(const std::string& process) const;

  /// The launcher's job that last opened the run.
  void note_job(const std::string& job) const;
  static std::string noted_job(const Config& config);

  /// Writes the files `address` and `key`, with which workers join.
  void advertise(const comm::Door& door) const;

  /// Where the caller puts the model's settings, once, and the ranks their shards, for each save.
  [[nodiscard]] std::filesystem::path settings_folder() const;
  [[nodiscard]] std::filesystem::path saving_folder(int64_t step) const;

  void append(const std::string& file, std::span<const nlohmann::ordered_json> lines) const;

  /// Turns the saving folder into a checkpoint, and only then deletes old ones.
  void commit(const Position& position, const Inputs& inputs, std::vector<comm::Group> ahead);

  /// Writes model/ from the checkpoint, unless it is there.
  [[nodiscard]] std::filesystem::path save_model() const;

 private:
  class Lock {
   public:
    explicit Lock(const std::filesystem::path& folder);
    Lock(const Lock&) = delete;
    Lock& operator=(const Lock&) = delete;
    ~Lock();

   private:
    int descriptor_;
  };

  void prepare_resume();
  void refuse_fewer_steps() const;
  std::optional<std::filesystem::path> create();
  [[nodiscard]] std::filesystem::path scratch_folder() const;

  const Config& config_;
  std::filesystem::path path_;
  policy::Rounding rounding_;
  std::optional<Lock> lock_;
  bool resumes_ = false;
  std::optional<Checkpoint> checkpoint_;
  std::optional<Scratch> scratch_;
};

}  // namespace cohort::run
