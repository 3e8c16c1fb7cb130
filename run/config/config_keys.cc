#include "run/config/config_keys.h"

#include <fmt/format.h>

#include "learner/objective.h"
#include "run/config/config_rules.h"

namespace cohort::run {
namespace {

using namespace rules;

/// A key that defines the run, so that a resume may not change it.
ConfigKey key(std::string name, auto& field, const auto& rule) {
  return {std::move(name), [&field, rule](const Setting& setting) { field = rule.read(setting); },
          [&field, rule] { return rule.write(field); }};
}

/// A key that a resume may change.
ConfigKey mutable_key(std::string name, auto& field, const auto& rule) {
  ConfigKey result = key(std::move(name), field, rule);
  result.defines_run = false;
  return result;
}

// The names of each enum in a config.

Choice<Device> devices() {
  using enum Device;
  return {{"auto", kAuto}, {"cpu", kCpu}, {"cuda", kCuda}};
}

Choice<policy::Kernels> kernels() {
  using enum policy::Kernels;
  return {{"tuned", kTuned}, {"reference", kReference}};
}

Choice<rollout::Transport> transports() {
  using enum rollout::Transport;
  return {{"auto", kAuto}, {"collective", kCollective}, {"zmq", kZmq}};
}

Choice<std::string> loss_types() {
  Choice<std::string> choice{};
  for (const learner::LossType& type : learner::loss_types())
    choice.options.emplace_back(type.name, type.name);
  return choice;
}

Choice<learner::Aggregation> aggregations() {
  using enum learner::Aggregation;
  return {{"sum_then_normalize", kSumThenNormalize}, {"normalize_then_sum", kNormalizeThenSum}};
}

Choice<learner::ScaleRewards> reward_scalings() {
  using enum learner::ScaleRewards;
  return {{"group", kGroup}, {"batch", kBatch}, {"none", kNone}};
}

Choice<learner::RatioLevel> ratio_levels() {
  using enum learner::RatioLevel;
  return {{"token", kToken}, {"sequence", kSequence}};
}

Choice<learner::Correction> corrections() {
  using enum learner::Correction;
  return {{"token_truncate", kTokenTruncate},
          {"token_mask", kTokenMask},
          {"sequence_truncate", kSequenceTruncate},
          {"sequence_mask", kSequenceMask},
          {"none", kNone}};
}

Choice<learner::Schedule> schedules() {
  using enum learner::Schedule;
  return {{"constant", kConstant}, {"linear", kLinear}, {"cosine", kCosine}};
}

Choice<policy::Precision> precisions() {
  using enum policy::Precision;
  return {{"bf16-mixed", kBf16Mixed},
          {"fp16-mixed", kFp16Mixed},
          {"fp8-mixed", kFp8Mixed},
          {"fp32", kFp32},
          {"bf16-pure", kBf16Pure}};
}

Choice<policy::Quantization> quantizations() { return {{"nf4", policy::Quantization::kNf4}}; }

Choice<policy::Rounding> roundings() {
  using enum policy::Rounding;
  return {{"dither", kDither}, {"nearest", kNearest}};
}

Choice<learner::ReduceDtype> reduce_dtypes() {
  using enum learner::ReduceDtype;
  return {{"fp32", kFp32}, {"bf16", kBf16}};
}

Choice<learner::Sharding> shardings() {
  using enum learner::Sharding;
  return {{"hybrid_shard", kHybridShard},
          {"full_shard", kFullShard},
          {"shard_grad_op", kShardGradOp},
          {"no_shard", kNoShard}};
}

}  // namespace

std::vector<ConfigKey> keys_of(Config& config) {
  constexpr int64_t kMaxTokens = 1 << 24;
  constexpr int64_t kMaxSteps = 1'000'000'000;
  constexpr int64_t kMaxProcesses = 4096;
  auto& data = config.data;
  auto& rollout = config.rollout;
  auto& episodes = config.episodes;
  auto& grpo = config.learner.grpo;
  auto& scaler = config.learner.scaler;
  auto& optimizer = config.learner.optimizer;

  std::vector<ConfigKey> keys = {
      mutable_key("output", config.output, unless(nullptr, Path())),
      key("seed", config.seed, integer(0, int64_t{1} << 53)),
      mutable_key("steps", config.steps, integer(1, kMaxSteps)),
      mutable_key("epochs", config.epochs, unless(nullptr, positive(1e6))),
      mutable_key("updates", config.updates, unless(nullptr, integer(1, kMaxSteps))),
      mutable_key("device", config.device, devices()),
      mutable_key("kernels", config.kernels, kernels()),
      mutable_key("timeout_s", config.timeout_s, positive(7 * 24 * 3600)),
      mutable_key("heartbeat_timeout_s", config.heartbeat_timeout_s, real(1, 24 * 3600)),
      mutable_key("listen", config.listen, unless(nullptr, HostAndPort())),
      key("model.path", config.model_path, FolderOrHubId()),
      key("model.revision", config.model_revision, unless(nullptr, Name())),
      key("model.base", config.model_base, unless(nullptr, FolderOrHubId())),
      key("model.quantization", config.quantization, unless(nullptr, quantizations())),
      key("model.lora.rank", config.lora.rank, integer(0, 1 << 12)),
      key("model.lora.alpha", config.lora.alpha, positive(1e6)),
      key("model.lora.targets", config.lora.targets, Projections()),
      key("model.lora.rslora", config.lora.rslora, Flag()),
      key("model.frozen", config.frozen, Patterns()),
      key("teacher.path", config.learner.teacher.path, unless(nullptr, FolderOrHubId())),
      key("teacher.quantization", config.learner.teacher.quantization,
          unless(nullptr, quantizations())),
      key("teacher.weight", config.learner.teacher.weight, real(0, 1e6)),
      key("data.train", data.train, DataSources()),
      mutable_key("data.eval", data.eval, DataSources()),
      key("data.filter", data.filter, unless(nullptr, Function())),
      key("data.map", data.map, unless(nullptr, Function())),
      key("data.curriculum", data.curriculum, unless(nullptr, Function())),
      key("data.curriculum_kwargs", data.curriculum_kwargs, Arguments()),
      key("data.prompt_column", data.prompt_column, Name()),
      key("data.chat", data.chat, unless("auto", Flag())),
      key("data.system_prompt", data.system_prompt, unless(nullptr, Text())),
      key("data.chat_template", data.chat_template, unless(nullptr, Path())),
      key("data.chat_template_kwargs", data.chat_template_kwargs, Arguments()),
      key("data.image_column", data.image_column, unless(nullptr, Name())),
      key("data.processor_kwargs", data.processor_kwargs, Arguments()),
      key("data.shuffle", data.shuffle, Flag()),
      key("data.max_prompt_tokens", data.max_prompt_tokens,
          unless(nullptr, integer(1, kMaxTokens))),

      key("warmup.data", config.warmup.data, DataSources()),
      key("warmup.steps", config.warmup.steps, integer(0, kMaxSteps)),
      key("warmup.rows_per_step", config.warmup.rows_per_step, integer(1, 1 << 16)),
      key("warmup.learning_rate", config.warmup.learning_rate, unless(nullptr, real(0, 1))),
  };
  for (size_t index = 0; index < config.rewards.size(); ++index) {
    RewardConfig& reward = config.rewards[index];
    const std::string prefix = fmt::format("rewards.{}.", index);
    keys.push_back(key(prefix + "function", reward.source.function, FunctionOrNull()));
    keys.push_back(key(prefix + "model", reward.source.model, unless(nullptr, FolderOrHubId())));
    keys.push_back(mutable_key(prefix + "device", reward.source.device, Name()));
    keys.push_back(key(prefix + "name", reward.source.name, unless(nullptr, Name())));
    keys.push_back(key(prefix + "weight", reward.weight, real(-1e9, 1e9)));
    keys.push_back(key(prefix + "kwargs", reward.source.kwargs, Arguments()));
    keys.push_back(
        mutable_key(prefix + "timeout_s", reward.source.timeout_s, positive(7 * 24 * 3600)));
    keys.push_back(mutable_key(prefix + "on_error", reward.on_error, OnErrorRule()));
  }
  keys.insert(
      keys.end(),
      {
          mutable_key("reward_workers", config.reward_workers, integer(1, 256)),
          mutable_key("reward_python", config.reward_python, unless(nullptr, Program())),
          key("rollout.prompts_per_step", rollout.prompts_per_step, integer(1, 1 << 16)),
          key("rollout.num_generations", rollout.num_generations,
              integer(2, 1 << 12, ", as GRPO compares the completions of one prompt")),
          key("rollout.max_completion_length", rollout.max_completion_length,
              integer(1, kMaxTokens)),
          key("rollout.temperature", rollout.temperature, real(0.001, 1000)),
          key("rollout.top_p", rollout.filters.top_p, positive(1)),
          key("rollout.top_k", rollout.filters.top_k, integer(0, kMaxTokens, ", where 0 is off")),
          key("rollout.min_p", rollout.filters.min_p, real(0, 1)),
          key("rollout.stop", rollout.stop, StopStrings()),
          key("rollout.tools", episodes.tools, Functions()),
          key("rollout.environment", episodes.environment, unless(nullptr, Function())),
          key("rollout.environment_kwargs", episodes.environment_kwargs, Arguments()),
          key("rollout.agent", episodes.agent, unless(nullptr, Function())),
          key("rollout.max_turns", episodes.max_turns, unless(nullptr, integer(1, kMaxTokens))),
          key("rollout.tool_parser", episodes.tool_parser, unless(nullptr, ToolParser())),
          mutable_key("rollout.tool_threads", episodes.tool_threads, integer(1, 1024)),
          mutable_key("rollout.tool_timeout_s", episodes.tool_timeout_s, positive(7 * 24 * 3600)),
          mutable_key("rollout.on_error", config.own_reward.on_error, OnErrorRule()),
          mutable_key("rollout.workers", rollout.workers, integer(0, kMaxProcesses)),
          key("rollout.max_staleness", rollout.max_staleness, integer(0, 1000)),
          mutable_key("rollout.sync", rollout.sync, transports()),
          mutable_key("rollout.memory_fraction", rollout.memory_fraction, positive(1)),
          key("grpo.loss_type", grpo.loss_type, LossRule{{}, loss_types()}),
          key("grpo.loss_kwargs", grpo.loss_kwargs, Arguments()),
          key("grpo.epsilon", grpo.epsilon, real(0, 1)),
          key("grpo.epsilon_high", grpo.epsilon_high, unless(nullptr, real(0, 1000))),
          key("grpo.delta", grpo.delta, unless(nullptr, real(1, 1e9))),
          key("grpo.sapo_temperature_pos", grpo.sapo_temperature_pos, positive(1000)),
          key("grpo.sapo_temperature_neg", grpo.sapo_temperature_neg, positive(1000)),
          key("grpo.vespo_k_pos", grpo.vespo_k_pos, real(0, 1000)),
          key("grpo.vespo_lambda_pos", grpo.vespo_lambda_pos, real(0, 1000)),
          key("grpo.vespo_k_neg", grpo.vespo_k_neg, real(0, 1000)),
          key("grpo.vespo_lambda_neg", grpo.vespo_lambda_neg, real(0, 1000)),
          key("grpo.top_entropy_quantile", grpo.top_entropy_quantile, real(0, 1)),
          key("grpo.off_policy_mask_threshold", grpo.off_policy_mask_threshold,
              unless(nullptr, real(0, 1e9))),
          key("grpo.router_aux_loss_coef", grpo.router_aux_loss_coef, real(0, 1000)),
          key("grpo.entropy_coef", grpo.entropy_coef, real(-1000, 1000)),
          key("grpo.beta", grpo.beta, real(0, 1000)),
          key("grpo.use_bias_correction_kl", grpo.use_bias_correction_kl, Flag()),
          key("grpo.sync_ref_model", grpo.sync_ref_model, Flag()),
          key("grpo.ref_model_mixup_alpha", grpo.ref_model_mixup_alpha, real(0, 1)),
          key("grpo.ref_model_sync_steps", grpo.ref_model_sync_steps, integer(1, kMaxSteps)),
          key("grpo.advantage", grpo.advantage, AdvantageRule()),
          key("grpo.multi_objective_aggregation", grpo.multi_objective_aggregation, aggregations()),
          key("grpo.scale_rewards", grpo.scale_rewards, reward_scalings()),
          key("grpo.importance_sampling_level", grpo.importance_sampling_level, ratio_levels()),
          key("grpo.mask_truncated_completions", grpo.mask_truncated_completions, Flag()),
          key("grpo.num_iterations", grpo.num_iterations, integer(1, 1000)),
          key("grpo.minibatches", grpo.minibatches, integer(1, 1 << 16)),
          mutable_key("grpo.generation_batches", grpo.generation_batches, integer(1, 1 << 16)),
          key("grpo.dynamic_sampling", grpo.dynamic_sampling, integer(0, 1000)),
          key("grpo.correction", grpo.correction, corrections()),
          key("grpo.correction_min", grpo.correction_min, real(0, 1)),
          key("grpo.correction_max", grpo.correction_max, real(1, 1e9)),
          key("optimizer.learning_rate", optimizer.learning_rate, real(0, 1)),
          key("optimizer.betas", optimizer.betas, Betas()),
          key("optimizer.eps", optimizer.eps, real(1e-30, 1)),
          key("optimizer.weight_decay", optimizer.weight_decay, real(0, 1000)),
          key("optimizer.max_grad_norm", optimizer.max_grad_norm, real(0, 1e9)),
          key("optimizer.schedule", optimizer.schedule, schedules()),
          key("optimizer.warmup_steps", optimizer.warmup_steps, real(0, kMaxSteps)),
          key("optimizer.min_lr_rate", optimizer.min_lr_rate, real(0, 1)),
          key("precision.mode", config.precision, precisions()),
          key("precision.rounding", config.learner.rounding, unless(nullptr, roundings())),
          key("precision.reduce_dtype", config.learner.reduce_dtype, reduce_dtypes()),
          key("precision.loss_scale", scaler.loss_scale, real(0, 0x1p64)),
          key("precision.initial_scale_power", scaler.initial_scale_power, integer(0, 64)),
          key("precision.loss_scale_window", scaler.loss_scale_window, integer(1, kMaxSteps)),
          key("precision.hysteresis", scaler.hysteresis, integer(1, 1000)),
          key("precision.min_loss_scale", scaler.min_loss_scale, positive(0x1p64)),
          mutable_key("learner.ranks", config.learner.ranks, integer(1, kMaxProcesses)),
          mutable_key("learner.sharding", config.learner.sharding, shardings()),
          mutable_key("learner.shard_size", config.learner.shard_size,
                      unless(nullptr, integer(1, kMaxProcesses))),
          mutable_key("learner.micro_batch_tokens", config.learner.micro_batch_tokens,
                      unless(nullptr, integer(1, kMaxTokens))),
          mutable_key("learner.reuse_activations", config.learner.reuse_activations, Flag()),
          mutable_key("learner.offload_optimizer", config.learner.offload_optimizer, Flag()),
          mutable_key("learner.activation_checkpointing", config.learner.activation_checkpointing,
                      unless("auto", Flag())),
          mutable_key("eval.every", config.eval.every, integer(0, kMaxSteps)),
          mutable_key("eval.num_generations", rollout.eval_generations, integer(1, 1 << 12)),
          mutable_key("eval.temperature", rollout.eval_temperature, real(0, 1000)),
          mutable_key("eval.max_rows", data.max_eval_rows, unless(nullptr, integer(1, 100'000))),
          mutable_key("eval.pass_reward", config.eval.pass_reward, unless(nullptr, Name())),
          mutable_key("eval.pass_threshold", config.eval.pass_threshold, real(-1e9, 1e9)),
          mutable_key("checkpoint.every", config.checkpoint.every, integer(0, kMaxSteps)),
          mutable_key("checkpoint.keep", config.checkpoint.keep,
                      unless("all", integer(1, kMaxSteps))),
          mutable_key("checkpoint.best", config.checkpoint.best, unless(nullptr, Name())),
          mutable_key("log.samples", config.log.samples, unless("all", integer(0, 1 << 16))),
          mutable_key("log.to", config.log.to, LoggerNames()),
          mutable_key("log.project", config.log.project, Name()),
          mutable_key("log.name", config.log.name, unless(nullptr, Name())),
      });
  return keys;
}

}  // namespace cohort::run
