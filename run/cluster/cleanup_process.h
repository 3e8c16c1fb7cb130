#pragma once

#include <sys/types.h>

#include <filesystem>

namespace cohort::run {

/// A private temporary folder, and a process that cleans up when this one ends, even by `kill -9`.
/// It removes the folder, and kills every process whose environment has kVariable set to the
/// folder's path. That includes programs that users' code has detached.
class CleanupProcess {
 public:
  static constexpr const char* kVariable = "COHORT_SCRATCH";

  CleanupProcess();
  CleanupProcess(const CleanupProcess&) = delete;
  CleanupProcess& operator=(const CleanupProcess&) = delete;

  /// Starts the cleanup, and waits a few seconds for it to finish.
  ~CleanupProcess();

  [[nodiscard]] const std::filesystem::path& folder() const { return folder_; }

 private:
  std::filesystem::path folder_;
  int alive_ = -1;  // the write end of a pipe; closing it starts the cleanup
  pid_t pid_ = 0;
};

}  // namespace cohort::run
