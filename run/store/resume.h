#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <vector>

#include "run/store/checkpoint.h"

/// Checks that a run can be resumed with a config. Failures throw BadInput, and name the key.
namespace cohort::run {

/// Removes the paths, since a project may move, and compare_inputs() recognizes its files by
/// content. It removes the secrets too, since a key may be replaced, and errors show the settings.
Config comparable(Config config);

/// A setting that defines a run, and that differs between two configs.
struct SettingChange {
  std::string key;  // `rewards` if their number differs
  nlohmann::json was;
  nlohmann::json is;

  /// Tells of the change from the config in `folder`.
  [[nodiscard]] std::string text(const std::filesystem::path& folder) const;
};

std::vector<SettingChange> changed_settings(const Config& earlier, const Config& now);

/// Describes the first changed setting that a resume may not change, if there is one.
std::optional<std::string> changed_setting(const Config& earlier, const Config& now,
                                           const std::filesystem::path& run);
/// Throws BadInput if changed_setting() finds one.
void refuse_changed_settings(const Config& earlier, const Config& now,
                             const std::filesystem::path& run);

/// Whether a reward model has changed, or a file of the rewards, the tools or the environment.
bool have_rewards_changed(const Checkpoint& earlier, const Inputs& now);

/// Whether the training data's rows have changed.
bool have_rows_changed(const Checkpoint& earlier, const Inputs& now);

/// Throws BadInput if a model or the data differ from the checkpoint's. Returns warnings of
/// the user's code that has changed. A run that `branches` there may have other data, other
/// rewards, and another teacher.
std::vector<std::string> compare_inputs(const Checkpoint& earlier, const Config& config,
                                        const Inputs& now, bool branches);

}  // namespace cohort::run
