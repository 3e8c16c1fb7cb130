#pragma once

#include <sys/types.h>

#include <filesystem>

namespace cohort::run {

/// A private temporary folder, and a process that clears up after this one, even after `kill -9`.
/// It removes the folder, and kills all that inherited kVariable with the folder's path. That finds
/// the programs that users' code has detached.
class Janitor {
 public:
  static constexpr const char* kVariable = "COHORT_SCRATCH";

  Janitor();
  Janitor(const Janitor&) = delete;
  Janitor& operator=(const Janitor&) = delete;

  /// Waits a few seconds for it to finish.
  ~Janitor();

  [[nodiscard]] const std::filesystem::path& folder() const { return folder_; }

 private:
  std::filesystem::path folder_;
  int alive_ = -1;  // a pipe, whose closing sets the janitor to work
  pid_t pid_ = 0;
};

}  // namespace cohort::run
