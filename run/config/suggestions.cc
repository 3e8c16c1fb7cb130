#include "run/config/suggestions.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <vector>

namespace cohort::run {
namespace {

std::string last_part(const std::string& key) { return key.substr(key.rfind('.') + 1); }

size_t edit_distance(const std::string& from, const std::string& to) {
  std::vector<size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : from) {
    size_t diagonal = row[0]++;
    for (size_t i = 1; i < row.size(); ++i) {
      const size_t replaced = diagonal + (std::tolower(letter) == to[i - 1] ? 0 : 1);
      diagonal = row[i];
      row[i] = std::min({replaced, row[i] + 1, row[i - 1] + 1});
    }
  }
  return row.back();
}

const std::map<std::string, std::string>& foreign_names() {
  static const std::map<std::string, std::string> names = {
      // TRL
      {"adam_beta1", "optimizer.betas"},
      {"adam_beta2", "optimizer.betas"},
      {"adam_epsilon", "optimizer.eps"},
      {"bf16", "precision.mode"},
      {"dataset_name", "data.train"},
      {"environment_factory", "rollout.environment"},
      {"eval_dataset", "data.eval"},
      {"eval_steps", "eval.every"},
      {"fp16", "precision.mode"},
      {"num_train_epochs", "epochs"},
      {"report_to", "log.to"},
      {"run_name", "log.name"},
      {"stop_strings", "rollout.stop"},
      {"steps_per_generation", "grpo.minibatches"},
      {"train_dataset", "data.train"},
      {"generation_batch_size", "rollout.prompts_per_step"},
      {"gradient_accumulation_steps", "learner.micro_batch_tokens"},
      {"gradient_checkpointing", "learner.activation_checkpointing"},
      {"log_completions", "log.samples"},
      {"lora_alpha", "model.lora.alpha"},
      {"lora_r", "model.lora.rank"},
      {"lr_scheduler_type", "optimizer.schedule"},
      {"max_new_tokens", "rollout.max_completion_length"},
      {"max_prompt_length", "data.max_prompt_tokens"},
      {"max_steps", "steps"},
      {"max_tool_calling_iterations", "rollout.max_turns"},
      {"model_name_or_path", "model.path"},
      {"output_dir", "output"},
      {"per_device_train_batch_size", "learner.micro_batch_tokens"},
      {"r", "model.lora.rank"},
      {"reward_funcs", "rewards"},
      {"reward_weights", "rewards.0.weight"},
      {"save_steps", "checkpoint.every"},
      {"save_total_limit", "checkpoint.keep"},
      {"shuffle_dataset", "data.shuffle"},
      {"target_modules", "model.lora.targets"},
      {"use_rslora", "model.lora.rslora"},
      {"use_vllm", "rollout.workers"},
      {"vllm_gpu_memory_utilization", "rollout.memory_fraction"},
      {"vllm_importance_sampling_clip_max", "grpo.correction_max"},
      {"vllm_importance_sampling_mode", "grpo.correction"},
      {"warmup_ratio", "optimizer.warmup_steps"},
      // verl
      {"clip_ratio", "grpo.epsilon"},
      {"clip_ratio_high", "grpo.epsilon_high"},
      {"clip_ratio_low", "grpo.epsilon"},
      {"custom_reward_function", "rewards"},
      {"default_local_dir", "output"},
      {"function_tool_path", "rollout.tools"},
      {"max_assistant_turns", "rollout.max_turns"},
      {"fsdp_size", "learner.shard_size"},
      {"gpu_memory_utilization", "rollout.memory_fraction"},
      {"grad_clip", "optimizer.max_grad_norm"},
      {"kl_loss_coef", "grpo.beta"},
      {"lora_rank", "model.lora.rank"},
      {"lr", "optimizer.learning_rate"},
      {"lr_warmup_steps", "optimizer.warmup_steps"},
      {"max_response_length", "rollout.max_completion_length"},
      {"n", "rollout.num_generations"},
      {"optimizer_offload", "learner.offload_optimizer"},
      {"ppo_max_token_len_per_gpu", "learner.micro_batch_tokens"},
      {"prompt_key", "data.prompt_column"},
      {"save_freq", "checkpoint.every"},
      {"total_training_steps", "steps"},
      {"train_batch_size", "rollout.prompts_per_step"},
      {"train_files", "data.train"},
      {"val_files", "data.eval"},
      {"experiment_name", "log.name"},
      {"filter_groups", "grpo.dynamic_sampling"},
      {"logger", "log.to"},
      {"loss_agg_mode", "grpo.loss_type"},
      {"norm_adv_by_std_in_grpo", "grpo.scale_rewards"},
      {"ppo_epochs", "grpo.num_iterations"},
      {"ppo_mini_batch_size", "grpo.minibatches"},
      {"project_name", "log.project"},
      {"reward_kwargs", "rewards.0.kwargs"},
      {"test_freq", "eval.every"},
      {"total_epochs", "epochs"},
  };
  return names;
}

}  // namespace

std::optional<std::string> suggest_key(const std::string& unknown,
                                       std::span<const std::string> known) {
  const std::string name = last_part(unknown);
  if (foreign_names().contains(name)) return foreign_names().at(name);
  const auto distance = [&](const std::string& key) {
    return std::pair(edit_distance(name, last_part(key)), edit_distance(unknown, key));
  };
  const std::string& nearest = *std::ranges::min_element(known, {}, distance);
  if (distance(nearest).first > 1 + (name.size() / 4)) return {};
  return nearest;
}

}  // namespace cohort::run
