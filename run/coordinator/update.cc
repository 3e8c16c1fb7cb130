#include "run/coordinator/update.h"

#include <fmt/format.h>
#include <algorithm>
#include <cmath>

#include "learner/schedule.h"

namespace cohort::run {
namespace {

constexpr int64_t kMaxSkippedInARow = 10;

/// Adds the ranks' reports to `sums`, and returns the norm of the gradient.
double add_up(comm::Trained& sums, std::span<const comm::Trained> by_rank, int64_t shards) {
  sums.grad_squares = 0;
  for (int64_t rank = 0; rank < std::ssize(by_rank); ++rank) {
    const comm::Trained& report = by_rank[rank];
    sums.tokens += report.tokens;
    sums.loss += report.loss;
    for (const auto& [name, sum] : report.metrics) sums.metrics[name] += sum;
    std::ranges::copy(report.means, std::back_inserter(sums.means));
    sums.gap += report.gap;
    sums.gap_tokens += report.gap_tokens;
    sums.gap_max = std::max(report.gap_max, sums.gap_max);
    sums.expert_loads.resize(report.expert_loads.size());
    for (size_t layer = 0; layer < report.expert_loads.size(); ++layer) {
      std::vector<int64_t>& sum = sums.expert_loads[layer];
      sum.resize(report.expert_loads[layer].size());
      std::ranges::transform(sum, report.expert_loads[layer], sum.begin(), std::plus());
    }
    // Further replicas repeat the first one's gradient.
    if (rank < shards || !std::isfinite(report.grad_squares))
      sums.grad_squares += report.grad_squares;
  }
  return std::sqrt(sums.grad_squares);
}

}  // namespace

Position first_position(const RunPlan& plan) {
  if (plan.precision != policy::Precision::kFp16Mixed) return {plan.first_step()};
  return {.step = plan.first_step(), .scaler = learner::LossScaler::initial(plan.learner.scaler)};
}

std::optional<comm::Update> decide_update(std::span<const comm::Trained> by_rank,
                                          const RunPlan& plan, Step& step) {
  UpdateTotals& learned = step.update_totals;
  Position& position = step.position;
  const double earlier_loss = learned.sums.loss;
  const double norm = add_up(learned.sums, by_rank, plan.learner.shards());
  learned.grad_norm += norm / static_cast<double>(plan.updates_in(position.step));
  const int64_t updates_per_tick = plan.updates ? 1 : plan.learner.grpo.updates_per_step();
  const int64_t tick = (position.updates + position.schedule_offset) / updates_per_tick;
  learned.learning_rate =
      learner::learning_rate(plan.learner.optimizer, tick, plan.updates.value_or(plan.steps));
  learned.by_update.push_back({learned.sums.loss - earlier_loss, norm, learned.learning_rate});
  const bool skipped = !std::isfinite(norm);
  ++(skipped ? position.skipped_updates : position.updates);
  position.skipped_in_a_row = skipped ? position.skipped_in_a_row + 1 : 0;

  const bool is_fp16 = plan.precision == policy::Precision::kFp16Mixed;
  if (is_fp16 && plan.learner.scaler.loss_scale == 0) {
    position.scaler.record(skipped, plan.learner.scaler);
  } else if (position.skipped_in_a_row >= kMaxSkippedInARow) {
    throw learner::NonFiniteGradients(fmt::format(
        "The gradient was not finite in {} updates in a row. Start a new run with a lower {}.",
        kMaxSkippedInARow,
        is_fp16 ? "precision.loss_scale, perhaps with a checkpoint of this one as model.path"
                : "optimizer.learning_rate, perhaps --from a checkpoint of this one"));
  }
  if (skipped) return {};
  return comm::Update{position.updates, learned.learning_rate, norm};
}

}  // namespace cohort::run
