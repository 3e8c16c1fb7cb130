#include "run/store/resume.h"

#include <fmt/format.h>

#include "base/errors.h"
#include "run/config/config_keys.h"
#include "run/config/secrets.h"
#include "run/store/migration.h"

namespace cohort::run {
namespace {

constexpr std::string_view kRemedy = "add --fresh to set that run aside, or choose another output";

/// The digest of a script's objects, which cannot be compared with that of a file.
bool is_of_objects(const std::string& digest) { return digest.starts_with('@'); }

/// Names a file of the rewards, the tools or the environment that has changed, if there is one.
std::optional<std::string> changed_reward_code(const Checkpoint& earlier, const Inputs& now) {
  const std::vector<std::string>& before = earlier.inputs.rewards;
  for (size_t i = 0; i < std::min(before.size(), now.rewards.size()); ++i) {
    if (before[i] == now.rewards[i] || is_of_objects(before[i]) != is_of_objects(now.rewards[i]))
      continue;
    if (is_of_objects(before[i])) {
      return i < earlier.config.rewards.size() ? fmt::format("the script's reward {}", i)
                                               : "a tool or the environment of the script";
    }
    if (i >= earlier.config.rewards.size())
      return "the file of a tool, the environment or the agent";
    // cohort's own files change with its releases, but what they score does not.
    const comm::RewardSource& source = earlier.config.rewards[i].source;
    if (!source.model && !source.function.starts_with("cohort."))
      return fmt::format("the file of rewards.{}.function", i);
  }
  if (has_changed(earlier.inputs.text.reward_code, now.text.reward_code))
    return "a file that the rewards import";
  return {};
}

}  // namespace

Config comparable(Config config) {
  config.model_path.clear();
  config.model_base.reset();
  if (config.learner.teacher.path) config.learner.teacher.path = "a model";
  for (RewardConfig& reward : config.rewards) {
    nlohmann::json kwargs = without_secrets(nlohmann::json::parse(reward.source.kwargs));
    if (auto& model = reward.source.model) {
      model = std::filesystem::path(*model).filename();
      kwargs.erase("revision");  // which says where the model is, as a path does
    }
    reward.source.kwargs = kwargs.dump();
  }
  for (auto* sources : {&config.data.train, &config.warmup.data}) {
    if (!has_weights(*sources)) sources->clear();
    for (comm::DataSource& source : *sources) source = {.weight = source.weight};
  }
  config.data.chat_template.reset();
  for (std::string* kwargs : {&config.episodes.environment_kwargs, &config.data.curriculum_kwargs,
                              &config.data.processor_kwargs, &config.learner.grpo.loss_kwargs})
    *kwargs = without_secrets(nlohmann::json::parse(*kwargs)).dump();
  for (std::string* file : config.users_code())
    *file = std::filesystem::path(place_in_script(*file)).filename();
  return config;
}

std::string SettingChange::text(const std::filesystem::path& folder) const {
  return fmt::format("{} is {:.200}, but the run in {} has {:.200}",
                     key == "rewards" ? "The number of rewards" : key, is.dump(), folder.string(),
                     was.dump());
}

std::vector<SettingChange> changed_settings(const Config& earlier, const Config& now) {
  std::vector<SettingChange> changes;
  Config before = comparable(earlier);
  Config after = comparable(now);
  if (before.rewards.size() != after.rewards.size()) {
    changes.push_back({"rewards", before.rewards.size(), after.rewards.size()});
    before.rewards = after.rewards;
  }
  if (earlier.updates.has_value() != now.updates.has_value()) {  // which is the schedule's unit
    changes.push_back({"updates", earlier.updates ? nlohmann::json(*earlier.updates) : nullptr,
                       now.updates ? nlohmann::json(*now.updates) : nullptr});
  }
  if (!after.learner.rounding || !policy::is_mixed(after.precision))
    after.learner.rounding = before.learner.rounding;
  const std::vector<ConfigKey> old_keys = keys_of(before);
  const std::vector<ConfigKey> new_keys = keys_of(after);
  for (size_t i = 0; i < new_keys.size(); ++i) {
    // As plain JSON, in which a map's order does not count.
    const nlohmann::json was = old_keys[i].write();
    const nlohmann::json is = new_keys[i].write();
    if (new_keys[i].defines_run && was != is) changes.push_back({new_keys[i].name, was, is});
  }
  return changes;
}

std::optional<std::string> changed_setting(const Config& earlier, const Config& now,
                                           const std::filesystem::path& run) {
  const std::vector<SettingChange> changes = changed_settings(earlier, now);
  if (changes.empty()) return {};
  return changes.front().text(run) + ", which a resume cannot change";
}

void refuse_changed_settings(const Config& earlier, const Config& now,
                             const std::filesystem::path& run) {
  if (const auto change = changed_setting(earlier, now, run))
    throw BadInput(fmt::format("{}; restore it, {}.", *change, kRemedy));
}

bool have_rewards_changed(const Checkpoint& earlier, const Inputs& now) {
  return changed_reward_code(earlier, now) ||
         has_changed(earlier.inputs.text.reward_models, now.text.reward_models);
}

bool have_rows_changed(const Checkpoint& earlier, const Inputs& now) {
  return earlier.inputs.data != now.data || has_changed(earlier.inputs.text.train, now.text.train);
}

std::vector<std::string> compare_inputs(const Checkpoint& earlier, const Config& config,
                                        const Inputs& now, bool branches) {
  const auto refuse = [&](std::string_view change, std::string_view note = "") {
    throw BadInput(fmt::format(
        "{} than {} was trained with; restore them, {}.{}", change, earlier.folder.string(),
        branches ? "or give it as model.path in place of --from" : kRemedy, note));
  };
  const Inputs& before = earlier.inputs;
  if (before.model != now.model || has_changed(before.whole_model, now.whole_model) ||
      before.adapter != now.adapter)
    refuse("model.path holds other weights",
           earlier.config.model_path.ends_with("/model")
               ? " A run that has gone on keeps its earlier model as model.old-N/."
               : "");
  if (!branches) {
    if (before.teacher != now.teacher || has_changed(before.whole_teacher, now.whole_teacher))
      refuse("teacher.path holds other weights or settings");
    if (has_changed(before.text.reward_models, now.text.reward_models))
      refuse("A reward's model holds other weights or settings");
  }
  if (before.settings != now.settings || has_changed(before.generation, now.generation) ||
      has_changed(before.text.tokenizer, now.text.tokenizer))
    refuse("model.path holds other settings or another tokenizer");
  if (before.text.warmup != now.text.warmup) refuse("warmup.data holds or yields other rows");
  const bool has_other_rows =
      have_rows_changed(earlier, now) && (!branches || config.counts_rows_as_trl());
  if (has_other_rows && !is_of_objects(now.data)) {
    refuse("data.train holds or yields other rows, or data.map returns other rows,",
           " A function with a random generator of its own must seed it.");
  }
  // Code may change, since that is how a fault in it is fixed.
  std::vector<std::string> warnings;
  const auto warn = [&](std::string_view file) {
    warnings.push_back(fmt::format("Warning: {} has changed since {}.", file,
                                   config.name_of_step(earlier.position.step)));
  };
  if (has_other_rows && is_of_objects(before.data)) warn("the script's training data");
  if (branches) return warnings;
  if (const auto file = changed_reward_code(earlier, now)) {
    warn(*file);
  } else if (has_changed(before.text.other_code, now.text.other_code)) {
    warn(
        "a file of the data's functions, the curriculum, the loss, the advantage function or the "
        "tool parser");
  }
  if (const std::string& loss = config.learner.grpo.loss_type;
      comm::is_of_script(loss) && loss != earlier.config.learner.grpo.loss_type)
    warn("the script's loss");
  for (size_t i = 0; i < config.rewards.size(); ++i) {
    const auto kwargs_in = [&](const Config& each) {
      return nlohmann::json::parse(each.rewards.at(i).source.kwargs);
    };
    if (!config.rewards[i].source.model && kwargs_in(config) != kwargs_in(earlier.config))
      warn(fmt::format("a secret in rewards.{}.kwargs", i));
  }
  return warnings;
}

}  // namespace cohort::run
