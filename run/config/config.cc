#include "run/config/config.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <algorithm>

#include "base/errors.h"
#include "learner/loss_scaler.h"
#include "learner/objective.h"
#include "run/config/config_keys.h"
#include "run/config/setting.h"
#include "run/config/suggestions.h"

namespace cohort::run {
namespace {

using Json = nlohmann::ordered_json;
using enum Setting::Kind;

constexpr size_t kMaxRewards = 100;

using Problems = std::vector<std::string>;

std::string wrong_value(const Setting& setting, const std::string& name,
                        const std::string& expected) {
  const bool is_bare = setting.kind == kScalar && !setting.quoted;
  const bool is_several = is_bare && setting.text.find(',') != std::string::npos;
  return fmt::format("{}: {} is {:.200}, but it must be {}.{}", setting.origin, name,
                     is_bare ? setting.text : setting.to_json().dump(), expected,
                     is_several ? " To try several values, use cohort sweep." : "");
}

void find_unknown_keys(const Setting& setting, const std::string& name,
                       const std::vector<std::string>& known, Problems& problems) {
  if (std::ranges::count(known, name) > 0) return;
  const auto inside = std::ranges::find_if(
      known, [&](const std::string& key) { return key.starts_with(name + "."); });
  if (inside != known.end() && setting.kind == kScalar) {
    problems.push_back(
        wrong_value(setting, name, fmt::format("a section, with keys such as {}", *inside)));
  } else if (inside == known.end() && (setting.children.empty() || setting.kind == kList)) {
    problems.push_back(fmt::format("{}: {:.200} is not a config key; {}", setting.origin, name,
                                   advice_on_key(name, known)));
  } else {
    for (const Setting& child : setting.children)
      find_unknown_keys(child, fmt::format("{}.{}", name, child.key), known, problems);
  }
}

size_t count_rewards(const Setting& root) {
  const Setting* rewards = root.find("rewards");
  if (rewards == nullptr) return 0;
  if (rewards->kind != kList || rewards->children.size() > kMaxRewards) {
    throw BadInput(
        wrong_value(*rewards, "rewards",
                    fmt::format("a list of up to {} items such as `- function: rewards.py:exact`",
                                kMaxRewards)));
  }
  return rewards->children.size();
}

/// What a config is for, which decides the keys that it needs.
enum class Purpose : uint8_t { kRun, kModelOnly };

void find_missing_keys(const Setting& root, const Config& config, Purpose purpose,
                       Problems& problems) {
  const auto require = [&](bool is_there, const std::string& name) {
    if (!is_there)
      problems.push_back(
          fmt::format("{}: {} is missing, and it has no default.", root.origin, name));
  };
  require(!config.model_path.empty(), "model.path");
  for (size_t index = 0; index < config.rewards.size(); ++index) {
    const comm::RewardSource& source = config.rewards[index].source;
    require(!source.function.empty() || source.model, fmt::format("rewards.{}.function", index));
  }
  require(config.warmup.steps == 0 || !config.warmup.data.empty(), "warmup.data");
  require(config.warmup.data.empty() || root.find("warmup.steps") != nullptr, "warmup.steps");
  if (purpose != Purpose::kRun || config.episodes.environment || config.episodes.agent) return;
  require(!config.data.train.empty() || config.data.curriculum, "data.train");
  require(!config.rewards.empty() || config.learner.teacher.path, "rewards.0.function");
}

/// Finds the settings that are in range, but that others make pointless or impossible.
void find_conflicts(const Setting& root, const Config& config, Problems& problems) {
  const auto require = [&](bool holds, const std::string& key, const std::string& expected) {
    if (!holds) problems.push_back(wrong_value(*root.find(key), key, expected));
  };
  require(!config.data.system_prompt || config.data.chat != false, "data.chat",
          "auto or true to use data.system_prompt");
  for (size_t index = 0; index < config.rewards.size(); ++index) {
    const comm::RewardSource& source = config.rewards[index].source;
    require(source.function.empty() || !source.model, fmt::format("rewards.{}.model", index),
            "null beside a function");
    require(source.model || source.device == "cpu", fmt::format("rewards.{}.device", index),
            "cpu unless the reward is a model, as a function chooses its own");
  }

  const comm::DataOptions& data = config.data;
  require(!has_weights(data.eval), "data.eval", "without weights, as each row is evaluated once");
  require(!data.curriculum || !has_weights(data.train), "data.curriculum",
          "null, or data.train must have no weights, as a curriculum chooses the rows itself");
  require(data.curriculum || data.curriculum_kwargs == "{}", "data.curriculum_kwargs",
          "{} unless data.curriculum is set");

  const comm::EpisodeOptions& episodes = config.episodes;
  require(!episodes.agent || (episodes.tools.empty() && !episodes.environment), "rollout.agent",
          "null beside rollout.tools or rollout.environment, as an agent runs its own tools");
  require(episodes.environment || episodes.environment_kwargs == "{}", "rollout.environment_kwargs",
          "{} unless rollout.environment is set");
  if (episodes.has_tasks()) {
    const std::string expected = "left out, as an environment of verifiers has its own";
    require(config.data.train.empty(), "data.train", expected);
    require(config.data.eval.empty(), "data.eval", expected);
    require(episodes.tools.empty(), "rollout.tools", expected);
  }
  require(!episodes.is_on() || config.data.chat != false, "data.chat",
          "auto or true with tools, an environment or an agent");
  require(episodes.is_on() || !episodes.max_turns, "rollout.max_turns",
          "null unless rollout.tools, rollout.environment or rollout.agent is set");

  if (config.lora.rank == 0 && config.lora != policy::LoraConfig()) {
    problems.push_back(fmt::format(
        "{}: model.lora has settings, but no rank above 0. Set model.lora.rank, or remove them.",
        root.find("model.lora")->origin));
  }

  require(config.rollout.max_staleness == 0 || config.rollout.workers > 0, "rollout.max_staleness",
          "0 unless rollout.workers is above 0, as ranks cannot sample while they train");
  require(config.rollout.eval_generations == 1 || config.rollout.eval_temperature > 0,
          "eval.num_generations", "1 unless eval.temperature is above 0, or all would be the same");
  require(config.eval.every == 0 || config.has_eval_rows(), "eval.every",
          "0 unless data.eval is set");
  require(!config.checkpoint.best.value_or("").starts_with("eval/") || config.eval.every > 0 ||
              config.evaluates_on_command(),
          "checkpoint.best", "a metric of training unless eval.every is above 0");
  require(!config.updates || !config.epochs, "updates", "null beside epochs");

  const learner::Options& options = config.learner;
  const learner::GrpoOptions& grpo = options.grpo;
  require(grpo.minibatches <= config.rollout.prompts_per_step, "grpo.minibatches",
          "at most rollout.prompts_per_step, as a minibatch is whole groups");
  require(config.rollout.prompts_per_step % grpo.generation_batches == 0, "grpo.generation_batches",
          "a divisor of rollout.prompts_per_step");
  require(!grpo.delta || learner::loss_type_of(grpo).takes_delta, "grpo.delta",
          fmt::format("null with {}, which has no such clip", grpo.loss_type));
  require(grpo.has_users_loss() || grpo.loss_kwargs == "{}", "grpo.loss_kwargs",
          "{} unless grpo.loss_type is a function");
  require(!grpo.sync_ref_model || grpo.beta > 0 || grpo.has_users_loss(), "grpo.sync_ref_model",
          "false unless grpo.beta is above 0, as there is no reference model");
  const learner::GrpoOptions usual;
  const bool sums_first = grpo.multi_objective_aggregation == usual.multi_objective_aggregation;
  require(sums_first || grpo.advantage == usual.advantage, "grpo.advantage",
          "group with normalize_then_sum");
  require((sums_first && grpo.advantage.index() == 0) || grpo.scale_rewards == usual.scale_rewards,
          "grpo.scale_rewards",
          "left out with normalize_then_sum or an advantage function, which do their own scaling");
  require(
      !options.teacher.path || grpo.importance_sampling_level == usual.importance_sampling_level,
      "grpo.importance_sampling_level", "token with a teacher, whose signal is for each token");
  require(options.teacher.path || !options.teacher.quantization, "teacher.quantization",
          "left out unless teacher.path is set");
  require(options.teacher.path || options.teacher.weight == 1, "teacher.weight",
          "left out unless teacher.path is set");
  require(!options.shard_size || options.sharding == learner::Sharding::kHybridShard,
          "learner.shard_size", "null unless learner.sharding is hybrid_shard");
  require(options.ranks % options.shards() == 0, "learner.shard_size",
          fmt::format("a divisor of learner.ranks, which is {}", options.ranks));

  const learner::LossScalerOptions& scaler = options.scaler;
  if (config.precision != policy::Precision::kFp16Mixed && scaler != learner::LossScalerOptions()) {
    problems.push_back(fmt::format(
        "{}: precision has settings of the loss scale, which only fp16-mixed uses. Remove them, or "
        "set precision.mode.",
        root.find("precision")->origin));
  }
  const double initial = learner::LossScaler::initial(scaler).scale;
  require(scaler.loss_scale > 0 || scaler.min_loss_scale <= initial, "precision.min_loss_scale",
          fmt::format("at most the initial scale of {}", initial));
}

Config read_config(const Setting& root, Purpose purpose) {
  Config config;
  config.rewards.resize(count_rewards(root));
  Config with_a_reward{.rewards =
                           std::vector<RewardConfig>(std::max<size_t>(1, config.rewards.size()))};
  std::vector<std::string> names;
  for (const ConfigKey& key : keys_of(with_a_reward)) names.push_back(key.name);
  Problems problems;
  for (const Setting& child : root.children) find_unknown_keys(child, child.key, names, problems);

  const size_t unknown = problems.size();
  for (const ConfigKey& key : keys_of(config)) {
    const Setting* setting = root.find(key.name);
    try {
      if (setting != nullptr) key.read(*setting);
    } catch (const Expected& expected) {
      problems.push_back(wrong_value(*setting, key.name, expected.what()));
    }
  }
  if (problems.size() == unknown) {  // or these would judge the defaults of the refused keys
    find_missing_keys(root, config, purpose, problems);
    find_conflicts(root, config, problems);
  }
  if (!problems.empty()) throw Refusals(std::move(problems));
  if (config.updates) config.steps = config.learner.grpo.steps_for(*config.updates);
  return config;
}

/// The hash in the default output folder's name. Keys at their defaults are left out, so that a key
/// added in a later version does not change the name.
uint32_t hash_of_run(Config config) {
  if (config.learner.rounding == policy::Rounding::kDither) config.learner.rounding.reset();
  Config defaults;
  defaults.rewards.resize(config.rewards.size());
  const std::vector<ConfigKey> keys = keys_of(config);
  const std::vector<ConfigKey> default_keys = keys_of(defaults);
  nlohmann::json changed;  // sorted by key
  for (size_t i = 0; i < keys.size(); ++i) {
    const Json value = keys[i].write();
    if (keys[i].defines_run && value != default_keys[i].write()) changed[keys[i].name] = value;
  }
  if (!config.from.empty()) changed["--from"] = config.from.string();
  return stable_hash(changed.dump());
}

/// JSON is YAML, except that YAML 1.1 readers take 1e-06 for a string. yaml-cpp's emitter has
/// that fault too, and replaces some characters.
std::string flow_yaml(const Json& value) {
  std::string text = value.dump();
  if (value.is_number_float() && text.find('.') == std::string::npos) {
    text.insert(text.find('e'), ".0");
  }
  return text;
}

std::string block_yaml(const Json& map, const std::string& indent) {
  const auto is_block = [](const Json& value) {
    if (!value.is_object() || value.empty()) return false;
    return std::ranges::all_of(value.items(), [](const auto& item) {
      return item.key().find_first_not_of("abcdefghijklmnopqrstuvwxyz_") == std::string::npos;
    });
  };
  std::string text;
  for (const auto& [key, value] : map.items()) {
    text += fmt::format("{}{}:", indent, key);
    if (is_block(value)) {
      text += "\n" + block_yaml(value, indent + "  ");
    } else if (value.is_array() && !value.empty() && std::ranges::all_of(value, is_block)) {
      text += "\n";
      for (const Json& item : value) {
        std::string entry = block_yaml(item, indent + "    ");
        entry.at(indent.size() + 2) = '-';
        text += entry;
      }
    } else {
      text += fmt::format(" {}\n", flow_yaml(value));
    }
  }
  return text;
}

}  // namespace

Refusals::Refusals(std::vector<std::string> all)
    : BadInput(fmt::format("{}", fmt::join(all, " "))), lines(std::move(all)) {}

std::string Config::name_of_step(int64_t step) const {
  return step > 0 || warmup.steps == 0 ? fmt::format("step {}", step)
                                       : fmt::format("warm-up step {}", step - first_step());
}

std::vector<double> Config::reward_weights(size_t count) const {
  std::vector<double> weights(count);
  for (size_t index = 0; index < count; ++index) weights[index] = reward(index).weight;
  return weights;
}

std::vector<std::string*> Config::users_code() {
  std::vector<std::string*> all;
  for (auto* setting : {&data.map, &data.filter, &data.curriculum, &episodes.environment,
                        &episodes.agent, &episodes.tool_parser}) {
    if (*setting) all.push_back(&**setting);
  }
  if (auto* function = std::get_if<std::string>(&learner.grpo.advantage)) all.push_back(function);
  if (learner.grpo.has_users_loss()) all.push_back(&learner.grpo.loss_type);
  for (std::string& tool : episodes.tools) all.push_back(&tool);
  for (RewardConfig& reward : rewards) all.push_back(&reward.source.function);
  return all;
}

std::string section_as_json(Config config, const std::string& section) {
  Json values;
  for (const ConfigKey& key : keys_of(config)) {
    if (key.name.starts_with(section + "."))
      values[key.name.substr(section.size() + 1)] = key.write();
  }
  return values.dump();
}

uint32_t stable_hash(std::string_view text) {
  uint32_t hash = 2166136261;  // FNV-1a
  for (const unsigned char byte : text) hash = (hash ^ byte) * 16777619;
  return hash;
}

Config load_config(const std::filesystem::path& file, const std::vector<std::string>& overrides,
                   bool needs_training_data, const std::filesystem::path& from) {
  Setting root = read_settings(file);
  for (const std::string& assignment : overrides) apply_override(root, assignment);
  if (const Setting* rows = root.find("data.eval"); rows != nullptr && !needs_training_data) {
    if (root.find("data.train") == nullptr) root.set("data.train", Setting(*rows));
  }
  Config config = read_config(root, Purpose::kRun);
  if (!from.empty())
    config.from = std::filesystem::weakly_canonical(std::filesystem::absolute(from));
  if (!config.from.has_filename()) config.from = config.from.parent_path();
  if (!config.output) {
    config.output = std::filesystem::current_path() / "runs" /
                    fmt::format("{}-{:08x}", file.stem().string(), hash_of_run(config));
  }
  return config;
}

Config load_serving_config(const std::string& source, const std::vector<std::string>& overrides) {
  const std::filesystem::path folder = source;
  std::error_code ignored;
  const bool is_run = std::filesystem::exists(folder / "config.yaml", ignored) &&
                      !std::filesystem::exists(folder / "config.json", ignored);
  Setting root = is_run ? read_settings(folder / "config.yaml")
                        : parse_settings("rollout: {max_completion_length: 4096}", "serve", ".");
  // The model's folder holds its adapter's settings and its chat template.
  std::erase_if(root.children, [](const Setting& child) { return child.key == "model"; });
  apply_override(root, "model.path=" + Json(source).dump());
  apply_override(root, "data={chat_template: null, max_prompt_tokens: null}");
  for (const std::string& assignment : overrides) apply_override(root, assignment);
  return read_config(root, Purpose::kModelOnly);
}

std::string to_yaml(const Config& config) {
  Config copy = config;
  Json tree;
  for (const ConfigKey& key : keys_of(copy)) {
    std::string pointer = "/" + key.name;
    std::ranges::replace(pointer, '.', '/');
    tree[Json::json_pointer(pointer)] = key.write();
  }
  tree.erase("output");
  return block_yaml(tree, "");
}

Config from_yaml(const std::string& yaml) {
  return read_config(parse_settings(yaml, "config.yaml", "/"), Purpose::kModelOnly);
}

}  // namespace cohort::run
