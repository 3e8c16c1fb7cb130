#include "run/config_keys.h"

#include <fmt/format.h>

#include "run/config_rules.h"

namespace cohort::run {
namespace {

using namespace rules;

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
      free_key("epochs", config.epochs, unless(nullptr, positive(1e6))),
      free_key("device", config.device, Choice<Device>{{"auto", "cpu", "cuda"}}),
      free_key("kernels", config.kernels, Choice<policy::Kernels>{{"tuned", "reference"}}),
      free_key("timeout_s", config.timeout_s, positive(7 * 24 * 3600)),
      free_key("heartbeat_timeout_s", config.heartbeat_timeout_s, real(1, 24 * 3600)),
      free_key("listen", config.listen, unless(nullptr, Place())),
      key("model.path", config.model_path, FolderOrHubId()),
      key("model.revision", config.model_revision, unless(nullptr, Name())),
      key("model.base", config.model_base, unless(nullptr, FolderOrHubId())),
      key("model.lora.rank", config.lora.rank, integer(0, 1 << 12)),
      key("model.lora.alpha", config.lora.alpha, positive(1e6)),
      key("model.lora.targets", config.lora.targets, Projections()),
      key("model.lora.rslora", config.lora.rslora, Flag()),
      key("data.train", data.train, DataSources()),
      free_key("data.eval", data.eval, DataSources{.may_be_null = true}),
      key("data.map", data.map, unless(nullptr, Function())),
      key("data.prompt_column", data.prompt_column, Name()),
      key("data.chat", data.chat, unless("auto", Flag())),
      key("data.system_prompt", data.system_prompt, unless(nullptr, Text())),
      key("data.chat_template", data.chat_template, unless(nullptr, Path())),
      key("data.chat_template_kwargs", data.chat_template_kwargs, Arguments()),
      key("data.shuffle", data.shuffle, Flag()),
      key("data.max_prompt_tokens", data.max_prompt_tokens,
          unless(nullptr, integer(1, kMaxTokens))),
  };
  for (size_t index = 0; index < config.rewards.size(); ++index) {
    RewardConfig& reward = config.rewards[index];
    const std::string prefix = fmt::format("rewards.{}.", index);
    keys.push_back(key(prefix + "function", reward.source.function, Function()));
    keys.push_back(key(prefix + "name", reward.source.name, unless(nullptr, Name())));
    keys.push_back(key(prefix + "weight", reward.weight, real(-1e9, 1e9)));
    keys.push_back(key(prefix + "kwargs", reward.source.kwargs, Arguments()));
    keys.push_back(
        free_key(prefix + "timeout_s", reward.source.timeout_s, positive(7 * 24 * 3600)));
    keys.push_back(free_key(prefix + "on_error", reward.on_error, Remedy()));
  }
  keys.insert(
      keys.end(),
      {
          free_key("reward_workers", config.reward_workers, integer(1, 256)),
          free_key("reward_python", config.reward_python, unless(nullptr, Program())),
          key("rollout.prompts_per_step", rollout.prompts_per_step, integer(1, 1 << 16)),
          key("rollout.num_generations", rollout.num_generations,
              integer(2, 1 << 12, ", as GRPO compares the completions of one prompt")),
          key("rollout.max_completion_length", rollout.max_completion_length,
              integer(1, kMaxTokens)),
          key("rollout.temperature", rollout.temperature, real(0.001, 1000)),
          key("rollout.top_p", rollout.truncation.top_p, positive(1)),
          key("rollout.top_k", rollout.truncation.top_k,
              integer(0, kMaxTokens, ", where 0 is off")),
          key("rollout.min_p", rollout.truncation.min_p, real(0, 1)),
          free_key("rollout.workers", rollout.workers, integer(0, kMaxProcesses)),
          key("rollout.max_staleness", rollout.max_staleness, integer(0, 1000)),
          free_key("rollout.sync", rollout.sync,
                   Choice<rollout::Transport>{{"auto", "collective", "zmq"}}),
          free_key("rollout.memory_fraction", rollout.memory_fraction, positive(1)),
          key("grpo.loss_type", grpo.loss_type,
              Choice<learner::LossType>{{"grpo", "dapo", "dr_grpo", "cispo", "sapo"}}),
          key("grpo.epsilon", grpo.epsilon, real(0, 1)),
          key("grpo.epsilon_high", grpo.epsilon_high, unless(nullptr, real(0, 1000))),
          key("grpo.beta", grpo.beta, real(0, 1000)),
          key("grpo.use_bias_correction_kl", grpo.use_bias_correction_kl, Flag()),
          key("grpo.scale_rewards", grpo.scale_rewards,
              Choice<learner::ScaleRewards>{{"group", "batch", "none"}}),
          key("grpo.importance_sampling_level", grpo.importance_sampling_level,
              Choice<learner::RatioLevel>{{"token", "sequence"}}),
          key("grpo.mask_truncated_completions", grpo.mask_truncated_completions, Flag()),
          key("grpo.num_iterations", grpo.num_iterations, integer(1, 1000)),
          key("grpo.minibatches", grpo.minibatches, integer(1, 1 << 16)),
          key("grpo.dynamic_sampling", grpo.dynamic_sampling, integer(0, 1000)),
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
          key("precision.rounding", config.learner.rounding,
              unless(nullptr, Choice<policy::Rounding>{{"dither", "nearest"}})),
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
          free_key("eval.every", config.eval.every, integer(0, kMaxSteps)),
          free_key("eval.num_generations", rollout.eval_generations, integer(1, 1 << 12)),
          free_key("eval.temperature", rollout.eval_temperature, real(0, 1000)),
          free_key("eval.max_rows", data.max_eval_rows, unless(nullptr, integer(1, 100'000))),
          free_key("eval.pass_reward", config.eval.pass_reward, unless(nullptr, Name())),
          free_key("eval.pass_threshold", config.eval.pass_threshold, real(-1e9, 1e9)),
          free_key("checkpoint.every", config.checkpoint.every, integer(0, kMaxSteps)),
          free_key("checkpoint.keep", config.checkpoint.keep, unless("all", integer(1, kMaxSteps))),
          free_key("log.samples", config.log.samples, unless("all", integer(0, 1 << 16))),
          free_key("log.to", config.log.to, LoggerNames()),
          free_key("log.project", config.log.project, Name()),
          free_key("log.name", config.log.name, unless(nullptr, Name())),
      });
  return keys;
}

}  // namespace cohort::run
