#include "learner/optimizer.h"

#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/zeros_like.h>

namespace cohort::learner {

AdamW::AdamW(std::span<const Buffer> buffers, const OptimizerOptions& options) : options_(options) {
  for (const Buffer& buffer : buffers) {
    const bool decays = buffer.layout.kind == policy::Kind::kMatrix;
    states_.push_back({buffer.master, buffer.grad, at::zeros_like(buffer.master),
                       at::zeros_like(buffer.master), decays ? options.weight_decay : 0});
  }
}

void AdamW::step(double learning_rate, double grad_norm) {
  const at::Tensor count = at::scalar_tensor(++updates_, at::kFloat);
  const double clip = options_.max_grad_norm / (grad_norm + 1e-6);
  for (const State& state : states_) {
    if (options_.max_grad_norm > 0 && clip < 1) state.grad.mul_(clip);
    at::_fused_adamw_(state.master, state.grad, state.exp_avg, state.exp_avg_sq, {}, count,
                      learning_rate, options_.betas[0], options_.betas[1], state.weight_decay,
                      options_.eps, /*amsgrad=*/false, /*maximize=*/false);
  }
}

}  // namespace cohort::learner
