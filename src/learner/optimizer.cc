#include "learner/optimizer.h"

#include <ATen/ops/stack.h>
#include <ATen/ops/zeros_like.h>

namespace cohort::learner {

AdamW::AdamW(const policy::Ops& ops, std::span<const Unit> units, const OptimizerOptions& options)
    : ops_(ops), options_(options) {
  for (const Unit& unit : units) {
    for (const Buffer& buffer : unit) {
      if (!buffer.trains()) continue;
      states_.push_back({buffer, at::zeros_like(buffer.master), at::zeros_like(buffer.master)});
    }
  }
}

comm::Updated AdamW::step(const comm::Update& update) const {
  const double clip = options_.max_grad_norm / (update.grad_norm + 1e-6);
  policy::AdamWStep step{.number = update.number,
                         .learning_rate = update.learning_rate,
                         .beta1 = options_.betas[0],
                         .beta2 = options_.betas[1],
                         .eps = options_.eps,
                         .grad_scale = options_.max_grad_norm > 0 && clip < 1 ? clip : 1};
  std::vector<at::Tensor> counts;
  for (const auto& [buffer, exp_avg, exp_avg_sq] : states_) {
    step.weight_decay = buffer.layout.kind == policy::Kind::kVector ? 0 : options_.weight_decay;
    counts.push_back(
        ops_.adamw({buffer.master, buffer.grad, exp_avg, exp_avg_sq, buffer.value}, step));
  }
  const at::Tensor totals = at::stack(counts).sum(0).cpu();
  return {.meant = totals[0].item<double>(), .lost = totals[1].item<double>()};
}

}  // namespace cohort::learner
