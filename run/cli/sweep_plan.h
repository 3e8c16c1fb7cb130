#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

namespace cohort::run {

/// One run of a sweep.
struct Trial {
  std::string name;                    // its folder within the sweep's
  std::vector<std::string> overrides;  // for `cohort train`
  size_t combination = 0;              // the index of its combination of settings
  bool is_finished = false;
  /// precision.rounding is unset, and the run takes `nearest` from the sweep's earlier runs.
  bool inherits_nearest = false;
  std::string warmup;  // the settings that decide its warm-up, or empty without one
};

/// Every combination of `key=a,b` settings with the first seed, then each with the second, and so
/// on, so that a sweep that is cut short can be compared. Throws BadInput if any of
/// them is not a valid config, or cannot resume the run that is in its folder.
std::vector<Trial> plan_sweep(const std::filesystem::path& config,
                              const std::vector<std::string>& settings, int64_t seeds,
                              const std::filesystem::path& output);

}  // namespace cohort::run
