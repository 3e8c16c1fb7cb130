#include "run/config_keys.h"

#include <algorithm>
#include <cmath>
#include <format>
#include <limits>

namespace cohort::run {
namespace {

using Json = nlohmann::ordered_json;
using enum Setting::Kind;

// A rule reads a setting into a field, and writes the field back as JSON.

struct Rule {
  static Json write(const auto& value) { return value; }
};

struct Integer : Rule {
  int64_t low;
  int64_t high;
  std::string_view reason;

  [[nodiscard]] int64_t read(const Setting& setting) const {
    const Json value = setting.to_json();
    if (value.is_number() && value >= low && value <= high && value == value.get<int64_t>()) {
      return value;
    }
    throw Expected(std::format("a whole number from {} to {}{}", low, high, reason));
  }
};

struct Real : Rule {
  double low;
  double high;
  bool above_low = false;

  [[nodiscard]] double read(const Setting& setting) const {
    const Json value = setting.to_json();
    if (value.is_number() && (above_low ? value > low : value >= low) && value <= high)
      return value;
    throw Expected(above_low ? std::format("a number above {}, up to {}", low, high)
                             : std::format("a number from {} to {}", low, high));
  }
};

Integer integer(int64_t low, int64_t high, std::string_view reason = "") {
  return {{}, low, high, reason};
}
Real real(double low, double high) { return {{}, low, high}; }
Real positive(double high) { return {{}, 0, high, true}; }

struct Flag : Rule {
  static bool read(const Setting& setting) {
    if (!setting.to_json().is_boolean()) throw Expected("true or false");
    return setting.to_json();
  }
};

struct Text : Rule {
  static std::string read(const Setting& setting) {
    if (setting.kind != kScalar) throw Expected("text");
    return setting.text;
  }
};

struct Name : Rule {
  static std::string read(const Setting& setting) {
    if (Text::read(setting).empty() || setting.text.size() > 4096 ||
        setting.text.find('\0') != std::string::npos) {
      throw Expected("text of 1 to 4096 bytes");
    }
    return setting.text;
  }
};

struct Path : Rule {
  static std::string read(const Setting& setting) {
    Name::read(setting);
    return setting.to_path();
  }
};

struct FolderOrHubId : Rule {
  static std::string read(const Setting& setting) {
    const std::string path = Path::read(setting);
    std::error_code ignored;
    const bool is_local = setting.text.find_first_of("./~") == 0 ||
                          std::ranges::count(setting.text, '/') > 1 ||
                          std::filesystem::exists(path, ignored);
    return is_local ? path : setting.text;
  }
};

struct Function : Rule {
  static std::string read(const Setting& setting) {
    const std::string text = Name::read(setting);
    if (text.find(':') == std::string::npos) throw Expected("file.py:name or module:name");
    return text.find(".py:") != std::string::npos ? Path::read(setting) : text;
  }
};

struct Files : Rule {
  static std::vector<std::string> read(const Setting& setting) {
    if (setting.kind == kScalar) return {Path::read(setting)};
    if (setting.kind != kList || setting.children.empty()) {
      throw Expected("a JSONL file, a file.py:function, or a list of these");
    }
    std::vector<std::string> files(setting.children.size());
    std::ranges::transform(setting.children, files.begin(), Path::read);
    return files;
  }
};

struct Betas : Rule {
  static std::array<double, 2> read(const Setting& setting) {
    const Json value = setting.to_json();
    const auto fits = [](const Json& beta) { return beta.is_number() && beta >= 0 && beta < 1; };
    if (!value.is_array() || value.size() != 2 || !std::ranges::all_of(value, fits)) {
      throw Expected("two numbers from 0 to below 1, such as [0.9, 0.999]");
    }
    return value;
  }
};

/// Gives them in the decoder's order, so that another order is not another run.
struct Projections : Rule {
  static std::vector<std::string> read(const Setting& setting) {
    std::vector<std::string> names;
    for (const std::string_view name : policy::kProjections) {
      if (std::ranges::count(setting.children, name, &Setting::text) > 0) names.emplace_back(name);
    }
    if (setting.kind != kList || names.empty() || names.size() != setting.children.size()) {
      throw Expected("a list of some of " + Json(policy::kProjections).dump());
    }
    return names;
  }
};

struct Place {
  static comm::HostPort read(const Setting& setting) {
    const auto place = comm::HostPort::parse(setting.text);
    if (!place) throw Expected("HOST or HOST:PORT, such as 0.0.0.0:29600 for every interface");
    return *place;
  }
  static Json write(const comm::HostPort& place) { return place.text(); }
};

/// A map that is passed on as JSON text.
struct Arguments {
  static std::string read(const Setting& setting) {
    if (setting.kind != kMap) throw Expected("a map, such as {name: value}");
    return setting.to_json().dump();
  }
  static Json write(const std::string& text) { return Json::parse(text); }
};

/// The names are in the order of the enum.
template <typename Enum>
struct Choice {
  std::vector<std::string> names;

  [[nodiscard]] Enum read(const Setting& setting) const {
    const auto found = std::ranges::find(names, setting.text);
    if (found != names.end()) return static_cast<Enum>(found - names.begin());
    std::string all = names[0];
    for (size_t i = 1; i < names.size(); ++i)
      all += (i + 1 < names.size() ? ", " : " or ") + names[i];
    throw Expected(all);
  }
  [[nodiscard]] Json write(Enum value) const { return names.at(static_cast<size_t>(value)); }
};

/// Leaves an optional field unset when the setting is `word`.
template <typename Inner>
struct Unless {
  Json word;
  Inner inner;

  [[nodiscard]] auto read(const Setting& setting) const
      -> std::optional<decltype(inner.read(setting))> {
    if (setting.to_json() == word) return {};
    try {
      return inner.read(setting);
    } catch (const Expected& expected) {
      const std::string name = word.is_null() ? "null" : word.get<std::string>();
      throw Expected(std::format("{} or {}", name, expected.what()));
    }
  }
  [[nodiscard]] Json write(const auto& value) const { return value ? inner.write(*value) : word; }
};

template <typename Inner>
Unless<Inner> unless(const Json& word, const Inner& inner) {
  return {word, inner};
}

Key key(std::string name, auto& field, const auto& rule) {
  return {std::move(name), [&field, rule](const Setting& setting) { field = rule.read(setting); },
          [&field, rule] { return rule.write(field); }};
}

Key free_key(std::string name, auto& field, const auto& rule) {
  Key result = key(std::move(name), field, rule);
  result.defines_run = false;
  return result;
}

}  // namespace

std::vector<Key> keys_of(Config& config) {
  constexpr int64_t kMaxTokens = 1 << 24;
  constexpr int64_t kMaxSteps = 1'000'000'000;
  constexpr int64_t kMaxProcesses = 4096;
  auto& data = config.data;
  auto& rollout = config.rollout;
  auto& grpo = config.learner.grpo;
  auto& scaler = config.learner.scaler;
  auto& optimizer = config.learner.optimizer;

  std::vector<Key> keys = {
      free_key("output", config.output, unless(nullptr, Path())),
      key("seed", config.seed, integer(0, int64_t{1} << 53)),
      free_key("steps", config.steps, integer(1, kMaxSteps)),
      free_key("device", config.device, Choice<Device>{{"auto", "cpu"}}),
      free_key("kernels", config.kernels, Choice<policy::Kernels>{{"tuned", "reference"}}),
      free_key("timeout_s", config.timeout_s, positive(7 * 24 * 3600)),
      free_key("heartbeat_timeout_s", config.heartbeat_timeout_s, real(1, 24 * 3600)),
      free_key("listen", config.listen, unless(nullptr, Place())),
      key("model.path", config.model_path, FolderOrHubId()),
      key("model.lora.rank", config.lora.rank, integer(0, 1 << 12)),
      key("model.lora.alpha", config.lora.alpha, positive(1e6)),
      key("model.lora.targets", config.lora.targets, Projections()),
      key("data.train", data.train, Files()),
      key("data.prompt_column", data.prompt_column, Name()),
      key("data.chat", data.chat, unless("auto", Flag())),
      key("data.system_prompt", data.system_prompt, unless(nullptr, Text())),
      key("data.chat_template_kwargs", data.chat_template_kwargs, Arguments()),
      key("data.shuffle", data.shuffle, Flag()),
      key("data.max_prompt_tokens", data.max_prompt_tokens,
          unless(nullptr, integer(1, kMaxTokens))),
  };
  for (size_t index = 0; index < config.rewards.size(); ++index) {
    RewardConfig& reward = config.rewards[index];
    const std::string prefix = std::format("rewards.{}.", index);
    keys.push_back(key(prefix + "function", reward.source.function, Function()));
    keys.push_back(key(prefix + "name", reward.source.name, unless(nullptr, Name())));
    keys.push_back(key(prefix + "weight", reward.weight, real(-1e9, 1e9)));
  }
  keys.insert(
      keys.end(),
      {
          key("rollout.prompts_per_step", rollout.prompts_per_step, integer(1, 1 << 16)),
          key("rollout.num_generations", rollout.num_generations,
              integer(2, 1 << 12, ", as GRPO compares the completions of one prompt")),
          key("rollout.max_completion_length", rollout.max_completion_length,
              integer(1, kMaxTokens)),
          key("rollout.temperature", rollout.temperature, real(0.001, 1000)),
          key("rollout.top_p", rollout.truncation.top_p, positive(1)),
          key("rollout.top_k", rollout.truncation.top_k, integer(0, kMaxTokens)),
          key("rollout.min_p", rollout.truncation.min_p, real(0, 1)),
          free_key("rollout.workers", rollout.workers, integer(0, kMaxProcesses)),
          key("rollout.max_staleness", rollout.max_staleness, integer(0, 1000)),
          free_key("rollout.sync", rollout.sync,
                   Choice<rollout::Transport>{{"auto", "collective", "zmq"}}),
          free_key("rollout.memory_fraction", rollout.memory_fraction, positive(1)),
          key("grpo.loss_type", grpo.loss_type, Choice<learner::LossType>{{"dapo"}}),
          key("grpo.epsilon", grpo.epsilon, real(0, 1)),
          key("grpo.epsilon_high", grpo.epsilon_high, unless(nullptr, real(0, 1000))),
          key("grpo.beta", grpo.beta, real(0, 1000)),
          key("grpo.use_bias_correction_kl", grpo.use_bias_correction_kl, Flag()),
          key("grpo.correction", grpo.correction,
              Choice<learner::Correction>{
                  {"token_truncate", "token_mask", "sequence_truncate", "sequence_mask", "none"}}),
          key("grpo.correction_max", grpo.correction_max, real(1, 1e9)),
          key("optimizer.learning_rate", optimizer.learning_rate, real(0, 1)),
          key("optimizer.betas", optimizer.betas, Betas()),
          key("optimizer.eps", optimizer.eps, real(1e-30, 1)),
          key("optimizer.weight_decay", optimizer.weight_decay, real(0, 1000)),
          key("optimizer.max_grad_norm", optimizer.max_grad_norm, real(0, 1e9)),
          key("optimizer.schedule", optimizer.schedule,
              Choice<learner::Schedule>{{"constant", "linear", "cosine"}}),
          key("optimizer.warmup_steps", optimizer.warmup_steps, real(0, kMaxSteps)),
          key("optimizer.min_lr_rate", optimizer.min_lr_rate, real(0, 1)),
          key("precision.mode", config.precision,
              Choice<policy::Precision>{
                  {"bf16-mixed", "fp16-mixed", "fp8-mixed", "fp32", "bf16-pure"}}),
          key("precision.reduce_dtype", config.learner.reduce_dtype,
              Choice<learner::ReduceDtype>{{"fp32", "bf16"}}),
          key("precision.loss_scale", scaler.loss_scale, real(0, 0x1p64)),
          key("precision.initial_scale_power", scaler.initial_scale_power, integer(0, 64)),
          key("precision.loss_scale_window", scaler.loss_scale_window, integer(1, kMaxSteps)),
          key("precision.hysteresis", scaler.hysteresis, integer(1, 1000)),
          key("precision.min_loss_scale", scaler.min_loss_scale, positive(0x1p64)),
          free_key("learner.ranks", config.learner.ranks, integer(1, kMaxProcesses)),
          free_key("learner.sharding", config.learner.sharding,
                   Choice<learner::Sharding>{
                       {"hybrid_shard", "full_shard", "shard_grad_op", "no_shard"}}),
          free_key("learner.shard_size", config.learner.shard_size,
                   unless(nullptr, integer(1, kMaxProcesses))),
          free_key("learner.micro_batch_tokens", config.learner.micro_batch_tokens,
                   integer(1, kMaxTokens)),
          free_key("learner.activation_checkpointing", config.learner.activation_checkpointing,
                   Flag()),
          free_key("checkpoint.every", config.checkpoint.every, integer(0, kMaxSteps)),
          free_key("checkpoint.keep", config.checkpoint.keep, unless("all", integer(1, kMaxSteps))),
          free_key("log.samples", config.logged_groups, unless("all", integer(0, 1 << 16))),
      });
  return keys;
}

}  // namespace cohort::run
