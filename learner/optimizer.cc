#include "learner/optimizer.h"

#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>

#include "policy/upload.h"

namespace cohort::learner {

AdamW::AdamW(const policy::Ops& ops, std::span<const Unit> units, const OptimizerOptions& options)
    : ops_(ops),
      host_ops_(policy::make_ops(policy::Kernels::kTuned, ops.precision())),
      options_(options) {
  for (const Unit& unit : units) {
    for (const Buffer& buffer : unit) {
      if (!buffer.trains()) continue;
      states_.push_back({buffer, at::zeros_like(buffer.master), at::zeros_like(buffer.master)});
    }
  }
}

at::Tensor AdamW::update(const State& state, const Piece& piece,
                         const policy::AdamWStep& step) const {
  const auto& [buffer, exp_avg, exp_avg_sq] = state;
  if (buffer.master.device() != buffer.value.device()) return update_on_host(state, piece, step);
  return ops_.adamw({piece.of(buffer.master), piece.of(buffer.grad), piece.of(exp_avg),
                     piece.of(exp_avg_sq), piece.of(buffer.value), buffer.dither(piece)},
                    step);
}

// The gradient and the value come to the host, and the value goes back. That is a third of the
// bytes that an update on the GPU would move.
at::Tensor AdamW::update_on_host(const State& state, const Piece& piece,
                                 const policy::AdamWStep& step) const {
  constexpr int64_t kChunk = 1 << 22;  // bounds the pinned memory
  const auto& [buffer, exp_avg, exp_avg_sq] = state;
  at::Tensor sums = at::zeros({4}, at::kDouble);
  for (int64_t done = 0; done < piece.size; done += kChunk) {
    const Piece chunk{piece.parameter, piece.first + done, piece.offset + done,
                      std::min(kChunk, piece.size - done)};
    const at::Tensor value = policy::on_host(chunk.of(buffer.value));
    sums.add_(
        host_ops_->adamw({chunk.of(buffer.master), policy::on_host(chunk.of(buffer.grad)),
                          chunk.of(exp_avg), chunk.of(exp_avg_sq), value, buffer.dither(chunk)},
                         step));
    chunk.of(buffer.value).copy_(value, /*non_blocking=*/true);
  }
  return sums;
}

void AdamW::restart() const {
  for (const State& state : states_) {
    state.exp_avg.zero_();
    state.exp_avg_sq.zero_();
  }
}

comm::Updated AdamW::step(const comm::Update& request) const {
  const double clip = options_.max_grad_norm / (request.grad_norm + 1e-6);
  policy::AdamWStep step{.number = request.number,
                         .learning_rate = request.learning_rate,
                         .beta1 = options_.betas[0],
                         .beta2 = options_.betas[1],
                         .eps = options_.eps,
                         .grad_scale = options_.max_grad_norm > 0 && clip < 1 ? clip : 1};
  std::vector<at::Tensor> sums;
  for (const State& state : states_) {
    step.weight_decay =
        state.buffer.layout.kind == policy::ParameterKind::kVector ? 0 : options_.weight_decay;
    for (const Piece& piece : state.buffer.pieces()) {
      if (!piece.parameter->is_frozen) sums.push_back(update(state, piece, step));
    }
  }
  if (sums.empty()) return {};  // a shard that holds only padding
  const at::Tensor on_host = at::stack(sums).sum(0).cpu();
  const auto* of = on_host.const_data_ptr<double>();
  return {.attempted = of[0], .lost = of[1], .moved = of[2], .visible = of[3]};
}

}  // namespace cohort::learner
