#pragma once

#include <cstdint>
#include <string>

namespace cohort::run {

/// This machine's place in a job that torchrun or srun started. Alone it is machine 0 of 1.
struct Launch {
  int64_t machine = 0;
  int64_t machines = 1;
  std::string first_host;  // the first machine's name; only that machine need know it
  std::string id;          // the same on all machines; empty without a launcher

  /// The job's id, which stays the same when the launcher restarts the job, as after a preemption.
  [[nodiscard]] std::string job() const;
  [[nodiscard]] bool is_restart() const;
};

/// Reads torchrun's or Slurm's environment variables. Throws BadInput if they are invalid.
Launch read_launch();

}  // namespace cohort::run
