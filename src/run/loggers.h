#pragma once

#include <filesystem>
#include <optional>

#include "run/child.h"
#include "run/config.h"

namespace cohort::run {

/// One process for each of `log.to`, which follows the run's files. The run tells them nothing, so
/// none can stop it or hold it up.
class Loggers {
 public:
  /// They pass on the steps from `first_step` on.
  Loggers(const LogConfig& config, const std::filesystem::path& run, int64_t first_step);
  Loggers(const Loggers&) = delete;
  Loggers& operator=(const Loggers&) = delete;

  /// Gives them a while to pass on the last lines.
  ~Loggers();

 private:
  std::filesystem::path end_mark_;
  std::map<std::string, Child> children_;
};

}  // namespace cohort::run
