#include "run/coordinator/step_trainer.h"

#include "comm/protocol/peer_names.h"
#include "learner/packing.h"
#include "run/coordinator/update.h"

namespace cohort::run {

StepTrainer::StepTrainer(const RunPlan& plan, Step& step, std::vector<comm::Envelope>& outbox)
    : plan_(plan), step_(step), start_(step.position) {
  learner::Shares shares =
      learner::split_batch(step.groups, plan.learner, plan.rollout.max_completion_length);
  int64_t loss_tokens = 0;
  for (int64_t update = 0; update < plan.updates_in(start_.step); ++update)
    loss_tokens += shares.minibatches[update % shares.minibatches.size()][0].loss_tokens;
  step.update_totals = {.loss_tokens = loss_tokens,
                        .token_weight = shares.minibatches[0][0].token_weight,
                        .loss_scale = start_.scaler.scale};
  for (int64_t minibatch = 0; minibatch < std::ssize(shares.minibatches); ++minibatch) {
    for (int64_t rank = 0; rank < plan.learner.ranks; ++rank) {
      outbox.push_back({comm::rank_name(rank), std::move(shares.minibatches[minibatch][rank])});
      // The first minibatch gets its old log-probs from its own first gradient.
      if (minibatch > 0)
        outbox.push_back({comm::rank_name(rank), comm::ComputeOldLogprobs{minibatch}});
    }
  }
}

comm::Train StepTrainer::next_gradient() {
  const int64_t index = gradients_++;
  return {.minibatch = index % plan_.learner.grpo.minibatches,
          .loss_scale = step_.position.scaler.scale,
          .is_first = index == 0};
}

void StepTrainer::add_gradient(std::span<const comm::Trained> by_rank) {
  update_ = decide_update(by_rank, plan_, step_);
}

std::optional<comm::Update> StepTrainer::begin_update() {
  if (update_) has_changed_weights_ = true;
  return update_;
}

void StepTrainer::add_update(std::span<const comm::Updated> by_rank) {
  comm::Updated& sums = step_.update_totals.weights;
  for (const comm::Updated& report : by_rank) {
    sums.attempted += report.attempted;
    sums.lost += report.lost;
    sums.moved += report.moved;
    sums.visible += report.visible;
  }
}

void StepTrainer::skip_remaining_updates() {
  const int64_t made = step_.position.updates - start_.updates;
  const int64_t skipped = start_.skipped_updates + plan_.updates_in(start_.step) - made;
  step_.update_totals.left_out = skipped - std::exchange(step_.position.skipped_updates, skipped);
}

bool StepTrainer::is_at_last_update() const { return gradients_ == plan_.updates_in(start_.step); }

}  // namespace cohort::run
