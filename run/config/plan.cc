#include "run/config/plan.h"

#include <algorithm>

#include "learner/objective.h"

namespace cohort::run {
namespace {

RunPlan on_one_rank(const Config& config, RunMode mode) {
  RunPlan plan{config, mode};
  plan.epochs.reset();
  plan.updates.reset();
  plan.listen.reset();
  plan.checkpoint = {};
  plan.lora = {};
  plan.frozen = {};
  plan.warmup = {};
  plan.data.curriculum.reset();
  plan.data.curriculum_kwargs = "{}";
  plan.learner = {.rounding = config.learner.rounding};
  plan.rollout.workers = plan.rollout.max_staleness = 0;
  return plan;
}

}  // namespace

int64_t RunPlan::updates_in(int64_t step) const {
  const int64_t usual = learner.grpo.updates_per_step();
  return updates ? std::min(usual, *updates + updates_left_out - ((step - 1) * usual)) : usual;
}

bool RunPlan::can_train_ahead() const {
  return reuses_activations() && learner.ranks == 1 && precision != policy::Precision::kFp16Mixed &&
         caller.prompts_per_call < rollout.prompts_per_step &&
         learner::Objective(learner).is_sum_over_groups();
}

void RunPlan::settle_weights(policy::Rounding rounding, std::optional<int64_t> local_shard_size) {
  learner.rounding = rounding;
  if (learner.sharding == learner::Sharding::kHybridShard && !learner.shard_size)
    learner.shard_size = local_shard_size;
}

void RunPlan::keep_memory_choices(const learner::Options& earlier) {
  if (!learner.micro_batch_tokens) learner.micro_batch_tokens = earlier.tokens_per_pass();
  if (!learner.activation_checkpointing.has_value() && earlier.recomputes_blocks())
    learner.activation_checkpointing = true;
}

void RunPlan::settle_work(int64_t data_steps, const Position& start, bool on_gpus) {
  trains_ahead = !on_gpus && can_train_ahead();
  if (start.step > 0) {
    updates_left_out =
        (start.step * learner.grpo.updates_per_step()) - start.updates - start.skipped_updates;
  }
  steps = updates ? learner.grpo.steps_for(*updates + updates_left_out) : data_steps;
}

void RunPlan::settle_code(const comm::Prepared& prepared) {
  learner.loss_arguments = prepared.loss_arguments;
  keeps_state = prepared.keeps_state;
  scores_in_order = prepared.scores_in_order;
  longest_demonstration = prepared.longest_demonstration;
}

RunPlan plan_warmup(RunPlan plan) {
  plan.updates.reset();
  plan.learner = plan.learner.for_warmup();
  learner::OptimizerOptions& optimizer = plan.learner.optimizer;
  optimizer.learning_rate = plan.warmup.learning_rate.value_or(optimizer.learning_rate);
  optimizer.schedule = learner::Schedule::kConstant;
  optimizer.warmup_steps = optimizer.min_lr_rate = 0;
  return plan;
}

RunPlan plan_evaluation(const Config& config, const CallerOptions& caller) {
  RunPlan plan = on_one_rank(config, RunMode::kEvaluate);
  plan.caller = caller;
  return plan;
}

RunPlan plan_serving(const Config& config, std::optional<int64_t> context) {
  RunPlan plan = on_one_rank(config, RunMode::kServe);
  plan.data.train = plan.data.eval = {};
  plan.data.map = plan.data.filter = {};
  plan.eval = {};
  plan.rewards.clear();
  plan.reward_workers = 1;
  plan.episodes = {.tool_parser = config.episodes.tool_parser};
  if (context && !config.data.max_prompt_tokens) {
    plan.rollout.max_completion_length =
        std::min(config.rollout.max_completion_length, *context / 2);
  }
  return plan;
}

}  // namespace cohort::run
