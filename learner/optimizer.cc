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
  std::vector<at::Tensor> sums;
  for (const auto& [buffer, exp_avg, exp_avg_sq] : states_) {
    step.weight_decay =
        buffer.layout.kind == policy::ParameterKind::kVector ? 0 : options_.weight_decay;
    for (const Piece& piece : buffer.pieces()) {
      sums.push_back(
          ops_.adamw({piece.of(buffer.master), piece.of(buffer.grad), piece.of(exp_avg),
                      piece.of(exp_avg_sq), piece.of(buffer.value), buffer.dither(piece)},
                     step));
    }
  }
  if (sums.empty()) return {};  // a shard that holds only padding
  const at::Tensor on_host = at::stack(sums).sum(0).cpu();
  const auto* of = on_host.const_data_ptr<double>();
  return {.attempted = of[0], .lost = of[1], .moved = of[2], .visible = of[3]};
}

}  // namespace cohort::learner
