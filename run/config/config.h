#pragma once

#include <algorithm>
#include <filesystem>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "base/errors.h"
#include "base/network.h"
#include "comm/protocol/text.h"
#include "learner/options.h"
#include "policy/model/lora.h"
#include "policy/precision.h"
#include "rollout/options.h"

namespace cohort::run {

enum class Device : uint8_t { kAuto, kCpu, kCuda };

/// What a failed reward call gives: a score that ranks last, no score, or the end of the run.
enum class OnError : uint8_t { kWorst, kSkip, kStop };

struct RewardConfig {
  comm::RewardSource source;
  double weight = 1;
  std::variant<OnError, double> on_error = OnError::kWorst;
};

/// When to evaluate, and what passes. rollout::Options holds an evaluation's sampling settings, and
/// comm::DataOptions its data.
struct EvalConfig {
  int64_t every = 0;
  std::optional<std::string> pass_reward;  // unset: the first reward
  double pass_threshold = 1;
};

struct LogConfig {
  std::optional<int64_t> samples = 1;  // groups per step; unset: all
  std::vector<std::string> to = {"tensorboard"};
  std::string project = "cohort";
  std::optional<std::string> name;
};

struct CheckpointConfig {
  int64_t every = 50;               // 0: only the last step
  std::optional<int64_t> keep = 2;  // unset: all
  std::optional<std::string> best;  // the metric whose best step is kept
};

inline bool has_weights(const std::vector<comm::DataSource>& sources) {
  return std::ranges::any_of(sources, [](const auto& source) { return source.weight.has_value(); });
}

/// Supervised steps before GRPO's first.
struct WarmupConfig {
  std::vector<comm::DataSource> data;
  int64_t steps = 0;
  int64_t rows_per_step = 16;
  std::optional<double> learning_rate;  // unset: the optimizer's
};

/// Every setting of a run, checked, with absolute paths. docs/config.md describes each key.
/// What a command makes of them is a RunPlan.
struct Config {
  std::optional<std::string> output;
  std::filesystem::path from;  // no key, but `train --from`, as an absolute path; empty without it
  int64_t seed = 0;
  int64_t steps = 100;
  std::optional<double> epochs;    // it decides steps, once the rows are counted
  std::optional<int64_t> updates;  // it decides steps too, and is the schedule's unit and length
  Device device = Device::kAuto;
  policy::Kernels kernels = policy::Kernels::kTuned;
  double timeout_s = 1800;
  double heartbeat_timeout_s = 15;
  std::optional<HostPort> listen;
  std::string model_path;
  std::optional<std::string> model_revision;
  std::optional<std::string> model_base;
  std::optional<policy::Quantization> quantization;
  policy::LoraConfig lora;
  std::vector<std::string> frozen;
  comm::DataOptions data;
  std::vector<RewardConfig> rewards;
  int64_t reward_workers = 4;
  std::optional<std::string> reward_python;
  rollout::Options rollout;
  comm::EpisodeOptions episodes;
  RewardConfig own_reward;  // the environment's or the agent's, which comes after `rewards`
  learner::Options learner;
  policy::Precision precision = policy::Precision::kBf16Mixed;
  EvalConfig eval;
  CheckpointConfig checkpoint;
  LogConfig log;
  WarmupConfig warmup;

  /// Position::step before any training. The warm-up ends at 0, where GRPO begins.
  [[nodiscard]] int64_t first_step() const { return -warmup.steps; }
  /// As in "step 3" or "warm-up step 20".
  [[nodiscard]] std::string name_of_step(int64_t step) const;

  [[nodiscard]] const RewardConfig& reward(size_t index) const {
    return index < rewards.size() ? rewards[index] : own_reward;
  }

  /// The weights of the first `count` rewards.
  [[nodiscard]] std::vector<double> reward_weights(size_t count) const;

  /// The settings that name users' functions, and the tool parser, which may be a file too.
  [[nodiscard]] std::vector<std::string*> users_code();

  [[nodiscard]] bool has_eval_rows() const { return !data.eval.empty() || episodes.has_tasks(); }

  /// Whether only the caller's commands begin an evaluation.
  [[nodiscard]] bool evaluates_on_command() const {
    return eval.every == 0 && data.eval.size() == 1 &&
           data.eval[0].path.starts_with("<script>:eval_dataset@");
  }

  /// Whether the rows are GRPOTrainer's, which keeps its place in them even if they change.
  [[nodiscard]] bool counts_rows_as_trl() const {
    return !data.train.empty() && data.train[0].path.starts_with("<script>:batches@");
  }

  [[nodiscard]] bool takes_workers() const { return rollout.workers > 0 || listen; }

  /// Whether the limits that the user has set ask for sequences of more tokens than this.
  [[nodiscard]] bool reaches_past(int64_t tokens) const {
    return data.max_prompt_tokens.value_or(1) + rollout.max_completion_length > tokens;
  }
};

/// All that is wrong with a config. Each line has the place, the key and the remedy.
struct Refusals : BadInput {
  explicit Refusals(std::vector<std::string> all);
  std::vector<std::string> lines;
};

/// Reads a file and `key=value` overrides, and fills in the default `output`. `from` is the path
/// that `train --from` names, if any. Throws BadInput.
Config load_config(const std::filesystem::path& file, const std::vector<std::string>& overrides,
                   bool needs_training_data = true, const std::filesystem::path& from = {});

/// The config with which `cohort serve` samples from a model. If `source` is a run or a checkpoint,
/// that is its own config, with `source` as the model.
Config load_serving_config(const std::string& source, const std::vector<std::string>& overrides);

/// The keys of one section as a JSON object, by their last parts.
std::string section_as_json(Config config, const std::string& section);

/// A hash for folder names. Unlike std::hash, it does not change with the compiler.
uint32_t stable_hash(std::string_view text);

/// The text of config.yaml: every setting except `output`.
std::string to_yaml(const Config& config);
Config from_yaml(const std::string& yaml);

}  // namespace cohort::run
