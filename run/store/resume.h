#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "run/store/checkpoint.h"

/// Checks that a run can be resumed with a config. Failures throw BadInput, and name the key.
namespace cohort::run {

/// Describes the first changed setting that a resume may not change, if there is one.
std::optional<std::string> changed_setting(const Config& earlier, const Config& now,
                                           const std::filesystem::path& run);
/// Throws BadInput if changed_setting() finds one.
void refuse_changed_settings(const Config& earlier, const Config& now,
                             const std::filesystem::path& run);

/// Throws BadInput if the model or the data differ from the checkpoint's. Returns a warning for
/// each reward whose file has changed.
std::vector<std::string> compare_inputs(const Checkpoint& earlier, const Inputs& now);

}  // namespace cohort::run
