#include "run/resume.h"

#include <format>

#include "run/config_keys.h"

namespace cohort::run {
namespace {

constexpr std::string_view kRemedy = "add --fresh to set that run aside, or choose another output";

/// A project may move. compare_inputs() knows its files by their content.
Config without_places(Config config) {
  config.model_path.clear();
  config.data.train.clear();
  config.data.chat_template.reset();
  if (auto& map = config.data.map) map = std::filesystem::path(*map).filename();
  for (RewardConfig& reward : config.rewards) {
    reward.source.function = std::filesystem::path(reward.source.function).filename();
  }
  return config;
}

}  // namespace

void refuse_changed_settings(const Config& earlier, const Config& now,
                             const std::filesystem::path& run) {
  const auto compare = [&](const std::string& key, const auto& was, const auto& is) {
    if (was == is) return;
    throw std::invalid_argument(std::format(
        "{} is {:.200}, but the run in {} has {:.200}, which a resume cannot change; restore it, "
        "{}.",
        key, nlohmann::json(is).dump(), run.string(), nlohmann::json(was).dump(), kRemedy));
  };
  compare("The number of rewards", earlier.rewards.size(), now.rewards.size());
  Config before = without_places(earlier);
  Config after = without_places(now);
  const std::vector<Key> old_keys = keys_of(before);
  const std::vector<Key> new_keys = keys_of(after);
  for (size_t i = 0; i < new_keys.size(); ++i) {
    // As plain JSON, in which a map's order does not count.
    const auto value = [](const Key& key) { return nlohmann::json(key.write()); };
    if (new_keys[i].defines_run) compare(new_keys[i].name, value(old_keys[i]), value(new_keys[i]));
  }
}

std::vector<std::string> compare_inputs(const Checkpoint& earlier, const Inputs& now) {
  const auto refuse = [&](std::string_view change) {
    throw std::invalid_argument(std::format("{} than {} was trained with; restore them, {}.",
                                            change, earlier.folder.string(), kRemedy));
  };
  const Inputs& before = earlier.inputs;
  if (before.model != now.model || before.adapter != now.adapter)
    refuse("model.path holds other weights");
  if (before.settings != now.settings)
    refuse("model.path holds other settings or another tokenizer");
  if (before.data != now.data)
    refuse("data.train holds or yields other rows, or data.map makes others of them,");
  std::vector<std::string> warnings;
  for (size_t i = 0; i < now.rewards.size(); ++i) {
    if (before.rewards.at(i) == now.rewards[i]) continue;
    warnings.push_back(
        std::format("Warning: the file of rewards.{}.function has changed since step {}.", i,
                    earlier.position.step));
  }
  return warnings;
}

}  // namespace cohort::run
