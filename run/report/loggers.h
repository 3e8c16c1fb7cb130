#pragma once

#include <filesystem>
#include <optional>

#include "base/child.h"
#include "run/config/config.h"

namespace cohort::run {

/// One child process for each logger in `log.to` (TensorBoard, W&B or MLflow). They read the run's
/// files as these grow, and get no messages, so none can stop or slow the run.
class Loggers {
 public:
  /// Starts the loggers, which report the steps from `first_step` on.
  Loggers(const LogConfig& config, const std::filesystem::path& run, int64_t first_step);
  Loggers(const Loggers&) = delete;
  Loggers& operator=(const Loggers&) = delete;

  /// Gives the loggers up to a minute to report the last lines.
  ~Loggers();

 private:
  std::filesystem::path end_mark_;
  std::map<std::string, Child> children_;
};

}  // namespace cohort::run
