#pragma once

#include <filesystem>
#include <string>

#include "base/child.h"

namespace cohort::run {

/// A child process that keeps a run's report.html current. Like a logger, it only reads the run's
/// files, and so can neither stop nor hold up the run.
class LiveReport {
 public:
  explicit LiveReport(const std::filesystem::path& run);

  /// Has the page written for the last time, with the `error` that ended the run, if any. A failure
  /// is only a warning, and returns false.
  [[nodiscard]] bool finish(const std::string& error) const;

 private:
  std::filesystem::path end_mark_;
  Child writer_;
};

}  // namespace cohort::run
