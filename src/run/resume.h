#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "run/checkpoint.h"

/// What a resume can honour. Refusals are std::invalid_argument, and name the key.
namespace cohort::run {

/// Words for the first setting that a resume cannot change, if one has changed.
std::optional<std::string> changed_setting(const Config& earlier, const Config& now,
                                           const std::filesystem::path& run);
void refuse_changed_settings(const Config& earlier, const Config& now,
                             const std::filesystem::path& run);

/// Refuses other weights and other data. Returns a warning for each reward whose file has changed.
std::vector<std::string> compare_inputs(const Checkpoint& earlier, const Inputs& now);

}  // namespace cohort::run
