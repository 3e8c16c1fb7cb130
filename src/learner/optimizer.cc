#include "learner/optimizer.h"

#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/zeros_like.h>

namespace cohort::learner {

AdamW::AdamW(std::span<const Unit> units, const OptimizerOptions& options) : options_(options) {
  for (const Unit& unit : units) {
    for (const Buffer& buffer : unit) {
      if (!buffer.trains()) continue;
      states_.push_back({buffer, at::zeros_like(buffer.master), at::zeros_like(buffer.master)});
    }
  }
}

void AdamW::step(const comm::Update& update) const {
  const at::Tensor count = at::scalar_tensor(update.number, at::kFloat);
  const double clip = options_.max_grad_norm / (update.grad_norm + 1e-6);
  for (const auto& [buffer, exp_avg, exp_avg_sq] : states_) {
    if (options_.max_grad_norm > 0 && clip < 1) buffer.grad.mul_(clip);
    const double decay = buffer.layout.kind == policy::Kind::kVector ? 0 : options_.weight_decay;
    at::_fused_adamw_(buffer.master, buffer.grad, exp_avg, exp_avg_sq, {}, count,
                      update.learning_rate, options_.betas[0], options_.betas[1], decay,
                      options_.eps, /*amsgrad=*/false, /*maximize=*/false);
    buffer.value.copy_(buffer.master);
  }
}

}  // namespace cohort::learner
