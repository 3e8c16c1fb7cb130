#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "policy/precision.h"
#include "policy/quantization.h"

namespace cohort::learner {

/// How a completion's advantage comes from its group's rewards.
enum class Baseline : uint8_t { kGroup, kLeaveOneOut };

/// Whether the rewards' weighted sum is normalised, or each reward by itself before the sum.
enum class Aggregation : uint8_t { kSumThenNormalize, kNormalizeThenSum };

/// Which standard deviation of the rewards divides the advantages.
enum class ScaleRewards : uint8_t { kGroup, kBatch, kNone };

/// Whether the policy ratio is each token's own, or the geometric mean over its completion.
enum class RatioLevel : uint8_t { kToken, kSequence };

/// The importance-sampling correction, which weighs the loss by the learner's old probability over
/// the sampler's, for each token or each sequence. A ratio outside `correction_min` and
/// `correction_max` is truncated to them, or masked to 0.
enum class Correction : uint8_t {
  kTokenTruncate,
  kTokenMask,
  kSequenceTruncate,
  kSequenceMask,
  kNone
};

struct GrpoOptions {
  std::string loss_type = "dapo";  // one of loss_types(), or a user's function
  double epsilon = 0.2;
  std::optional<double> epsilon_high;  // unset: epsilon, or 5 for cispo
  double beta = 0;                     // the KL coefficient; with 0 there is no reference model
  bool use_bias_correction_kl = true;
  Correction correction = Correction::kTokenTruncate;
  double correction_max = 3;
  ScaleRewards scale_rewards = ScaleRewards::kGroup;
  RatioLevel importance_sampling_level = RatioLevel::kToken;
  bool mask_truncated_completions = false;
  int64_t num_iterations = 1;
  int64_t minibatches = 1;
  int64_t generation_batches = 1;  // equal parts of a batch, which are each normalised alone
  int64_t dynamic_sampling = 0;
  std::variant<Baseline, std::string> advantage = Baseline::kGroup;  // or a user's function
  Aggregation multi_objective_aggregation = Aggregation::kSumThenNormalize;
  std::optional<double> delta;  // the dual clip: the most that a ratio counts for
  double entropy_coef = 0;
  std::string loss_kwargs = "{}";  // JSON, for a user's function
  double correction_min = 0;
  double top_entropy_quantile = 1;
  std::optional<double> off_policy_mask_threshold;
  double router_aux_loss_coef = 0;

  double sapo_temperature_pos = 1;
  double sapo_temperature_neg = 1.05;

  double vespo_k_pos = 2;
  double vespo_lambda_pos = 3;
  double vespo_k_neg = 3;
  double vespo_lambda_neg = 2;

  bool sync_ref_model = false;
  double ref_model_mixup_alpha = 0.6;
  int64_t ref_model_sync_steps = 512;  // in updates

  [[nodiscard]] bool has_users_loss() const { return loss_type.find(':') != std::string::npos; }

  [[nodiscard]] int64_t updates_per_step() const { return num_iterations * minibatches; }
  [[nodiscard]] int64_t steps_for(int64_t updates) const {
    return 1 + ((updates - 1) / updates_per_step());
  }
};

/// On-policy distillation: a frozen model whose log-probs add to each token's advantage.
struct TeacherOptions {
  std::optional<std::string> path;
  double weight = 1;
  std::optional<policy::Quantization> quantization;
};

enum class Schedule : uint8_t { kConstant, kLinear, kCosine };

struct OptimizerOptions {
  double learning_rate = 1e-6;
  std::array<double, 2> betas = {0.9, 0.999};
  double eps = 1e-8;
  double weight_decay = 0;
  double max_grad_norm = 1;  // 0 does not clip
  Schedule schedule = Schedule::kConstant;
  double warmup_steps = 0;  // a value below 1 is a fraction of the schedule
  double min_lr_rate = 0;
};

/// The settings of loss scaling in fp16-mixed, with DeepSpeed's names.
struct LossScalerOptions {
  double loss_scale = 0;  // 0 is dynamic
  int64_t initial_scale_power = 16;
  int64_t loss_scale_window = 1000;
  int64_t hysteresis = 2;
  double min_loss_scale = 1;

  bool operator==(const LossScalerOptions&) const = default;
};

/// The dtype in which gradients are summed across ranks.
enum class ReduceDtype : uint8_t { kFp32, kBf16 };

/// How the weights are sharded, named after FSDP's ShardingStrategy.
enum class Sharding : uint8_t { kHybridShard, kFullShard, kShardGradOp, kNoShard };

struct Options {
  GrpoOptions grpo;
  OptimizerOptions optimizer;
  LossScalerOptions scaler;
  std::optional<policy::Rounding> rounding;  // unset: a resumed run's own, and otherwise dither
  ReduceDtype reduce_dtype = ReduceDtype::kFp32;
  int64_t ranks = 1;
  Sharding sharding = Sharding::kHybridShard;
  std::optional<int64_t> shard_size;          // for hybrid_shard; unset: one machine's ranks
  std::optional<int64_t> micro_batch_tokens;  // unset: a resumed run's own, or the device's
  std::optional<bool> activation_checkpointing = false;  // unset: only if memory needs it
  bool reuse_activations = true;   // where RunPlan::reuses_activations() allows it
  bool offload_optimizer = false;  // a GPU's master weights and Adam's moments lie on the host
  TeacherOptions teacher;

  // These are no keys of the config.
  std::vector<std::string> loss_arguments;  // that a loss in Python names
  bool is_supervised = false;  // the loss is the negative log-likelihood, and nothing else

  [[nodiscard]] Options for_warmup() const {
    Options supervised = *this;
    supervised.grpo = {.correction = Correction::kNone};
    supervised.teacher = {};
    supervised.loss_arguments = {};
    supervised.is_supervised = true;
    return supervised;
  }

  [[nodiscard]] policy::Rounding rounding_or_default() const {
    return rounding.value_or(policy::Rounding::kDither);
  }

  [[nodiscard]] bool recomputes_blocks() const { return activation_checkpointing.value_or(false); }

  /// `micro_batch_tokens`, or the default of a CPU.
  [[nodiscard]] int64_t tokens_per_pass() const { return micro_batch_tokens.value_or(2048); }

  /// The number of ranks over which one replica of the model is sharded.
  [[nodiscard]] int64_t shards() const {
    return sharding == Sharding::kNoShard ? 1 : shard_size.value_or(ranks);
  }
};

}  // namespace cohort::learner
