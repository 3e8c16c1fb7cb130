#pragma once

#include <stdexcept>

#include "run/coordinator/coordinator.h"
#include "run/report/progress.h"
#include "run/store/run_folder.h"

namespace cohort::run {

/// Makes checkpoints of the shards that the ranks write, keeps best/ current, and prunes. The steps
/// in memory are worth more than any one write, so only the last save ends a run by failing.
class Saver {
 public:
  struct LastSaveFailed : std::runtime_error {
    using std::runtime_error::runtime_error;
  };

  Saver(const Config& config, RunFolder& folder, const Progress& progress)
      : config_(config), folder_(folder), progress_(progress) {}

  /// Takes note of a finished step and its evaluation, which prove some weights finite.
  void record(const Coordinator::Actions& actions);

  /// Commits the save, or after some tries gives it up. Returns false, after a pause, if the ranks
  /// are to write it again. Throws LastSaveFailed.
  bool settle(const Coordinator::Saved& saved);

  /// Writes the newest checkpoint's checkpoint-N, or warns that it could not.
  void save_for_trainer() const;

  /// Writes best/ and prunes, once the run has taken its steps. Errors are thrown.
  void finish(int64_t steps) const;

 private:
  void commit(const Coordinator::Saved& saved);
  void tidy();

  const Config& config_;
  RunFolder& folder_;
  const Progress& progress_;
  int64_t valid_version_ =
      config_.first_step();  // the newest weights that have given finite logits
  int failures_ = 0;         // of the save in progress
};

}  // namespace cohort::run
