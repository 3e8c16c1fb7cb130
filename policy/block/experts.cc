// A block's routed experts. The tokens are sorted by expert, so that each expert's weights take one
// matmul with just its tokens. The groups' sizes stay on the device.
#include <ATen/ops/arange.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/searchsorted.h>

#include "policy/block/block.h"
#include "policy/ops/autograd.h"

namespace cohort::policy {

at::Tensor Block::experts(const at::Tensor& normed, const ExpertsConfig& all,
                          Stream& stream) const {
  using enum WeightRole;
  const at::Tensor logits =
      ops.linear(normed, weights[kRouter], kNoWeight, OperandFormat::kPlain).to(at::kFloat);
  // Of experts with equal logits, the first is chosen.
  const at::Tensor chosen =
      batch.experts.defined() ? batch.experts.narrow(1, plan.first_expert, all.active).to(at::kLong)
                              : logits.detach()
                                    .argsort(/*stable=*/true, 1, /*descending=*/true)
                                    .slice(1, 0, all.active)
                                    .contiguous();
  stream.experts.push_back(chosen);
  const at::Tensor shares =
      all.renormalizes ? logits.gather(1, chosen).softmax(1) : logits.softmax(1).gather(1, chosen);

  // Each choice gets a row. `order` has each row's choice, and `places` each choice's row.
  const auto [by_row, order] = chosen.flatten().sort(std::optional(true), 0, /*descending=*/false);
  const at::Tensor places = at::empty_like(order)
                                .scatter_(0, order, at::arange(order.numel(), order.options()))
                                .view(chosen.sizes());
  const at::Tensor ends = at::searchsorted(by_row, at::arange(all.count, order.options()),
                                           /*out_int32=*/true, /*right=*/true);
  const at::Tensor rows = with_backward(
      normed.detach().index_select(0, order.div(all.active, "floor")), {normed},
      [&own = ops, places](const at::Tensor& grad) -> Grads {
        return {own.sum_rows(grad, places, places.new_ones(places.sizes(), at::kFloat))};
      });

  const at::Tensor inner =
      ops.glu(ops.grouped_linear(rows, weights[kExpertsGateUp], ends), config.mlp.activation);
  return ops.sum_rows(ops.grouped_linear(inner, weights[kExpertsDown], ends), places, shares);
}

}  // namespace cohort::policy
