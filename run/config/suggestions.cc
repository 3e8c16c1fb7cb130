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
      {"compute_loss_func", "grpo.loss_type"},
      {"vllm_importance_sampling_clip_min", "grpo.correction_min"},
      {"dataset_name", "data.train"},
      {"environment_factory", "rollout.environment"},
      {"eval_dataset", "data.eval"},
      {"eval_steps", "eval.every"},
      {"fp16", "precision.mode"},
      {"num_generations", "rollout.num_generations"},  // and not eval's, which is spelled nearer
      {"temperature", "rollout.temperature"},
      {"eval_strategy", "eval.every"},
      {"save_strategy", "checkpoint.every"},
      {"lora_target_modules", "model.lora.targets"},
      {"use_peft", "model.lora.rank"},
      {"teacher_model_name_or_path", "teacher.path"},
      {"dtype", "precision.mode"},
      {"torch_dtype", "precision.mode"},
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
      {"load_in_4bit", "model.quantization"},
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
      {"clip_ratio_c", "grpo.delta"},
      {"entropy_coeff", "grpo.entropy_coef"},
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

/// What to know before copying a foreign key's value to its key in cohort.
const std::map<std::string, std::string>& conversions() {
  const std::string in_steps = "It counts batches, where TRL counts optimizer updates.";
  const std::string in_tokens =
      "It counts tokens, and changes only the memory. rollout.prompts_per_step sets the batch.";
  static const std::map<std::string, std::string> notes = {
      {"max_steps", "It counts batches. To count optimizer updates, as TRL does, set updates."},
      {"eval_steps", in_steps},
      {"save_steps", in_steps},
      {"per_device_train_batch_size", in_tokens},
      {"gradient_accumulation_steps", in_tokens},
      {"generation_batch_size", "It counts prompts, so divide by num_generations."},
      {"steps_per_generation", "It counts updates, so divide by gradient_accumulation_steps."},
      {"ppo_mini_batch_size", "It is their number: train_batch_size / ppo_mini_batch_size."},
      {"max_tool_calling_iterations", "It counts the model's turns, so add 1."},
      {"max_prompt_length", "Longer prompts are skipped, not cut."},
      {"warmup_ratio", "A value below 1 is a fraction of the run."},
      {"use_vllm", "It is a number of processes that sample; 0 samples in the learner's."},
      {"filter_groups", "It is the most rounds of replacements."},
      {"load_in_4bit", "It is a name: nf4."},
      {"bf16", "It is a name, such as bf16-mixed."},
      {"fp16", "It is a name, such as fp16-mixed."},
      {"log_completions", "It is a number of groups in each step."},
      {"norm_adv_by_std_in_grpo", "It is group for true, and none for false."},
      {"loss_agg_mode", "token-mean is dapo, and seq-mean-token-mean is grpo."},
  };
  return notes;
}

/// Foreign keys for which cohort has no setting, and why.
const std::map<std::string, std::string>& absent_features() {
  const std::string own_engine = "cohort has its own kernels and sampler, so remove it.";
  const std::string no_tensor_parallelism =
      "cohort has no tensor parallelism. learner.ranks shards the training.";
  static const std::map<std::string, std::string> notes = {
      {"adv_estimator", "cohort has no critic. grpo.advantage chooses the baseline."},
      {"attn_implementation", own_engine},
      {"deepspeed", "cohort shards by itself. Set learner.ranks."},
      {"logging_steps", "cohort logs every step, so remove it."},
      {"lora_dropout", "cohort has no dropout, so that training computes what sampling did."},
      {"repetition_penalty", "cohort has no repetition penalty. A reward can give one."},
      {"tensor_model_parallel_size", no_tensor_parallelism},
      {"use_kl_in_reward",
       "cohort has no KL penalty inside the reward. grpo.beta puts it in the loss."},
      {"use_liger_kernel", own_engine},
      {"use_remove_padding", "cohort never pads, so remove it."},
      {"vllm_mode", own_engine},
      {"vllm_tensor_parallel_size", no_tensor_parallelism},
  };
  return notes;
}

}  // namespace

std::string advice_on_key(const std::string& unknown, std::span<const std::string> known) {
  const std::string name = last_part(unknown);
  if (unknown.starts_with("critic.")) return "cohort has no critic.";
  if (absent_features().contains(name)) return absent_features().at(name);
  if (foreign_names().contains(name)) {
    return "did you mean " + foreign_names().at(name) + "?" +
           (conversions().contains(name) ? " " + conversions().at(name) : "");
  }
  const auto distance = [&](const std::string& key) {
    // The warm-up's keys have namesakes that are meant more often.
    return std::tuple(edit_distance(name, last_part(key)),
                      key.starts_with("warmup.") != unknown.starts_with("warm"),
                      edit_distance(unknown, key));
  };
  const std::string& nearest = *std::ranges::min_element(known, {}, distance);
  if (std::get<0>(distance(nearest)) > 1 + (name.size() / 4)) return "docs/config.md lists them.";
  return "did you mean " + nearest + "?";
}

}  // namespace cohort::run
