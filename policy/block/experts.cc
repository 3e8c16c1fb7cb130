// A block's routed experts. The tokens are sorted by expert, so that each expert's weights take one
// matmul with just its tokens. The groups' sizes stay on the device.
#include <ATen/ops/arange.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/searchsorted.h>

#include "policy/block/block.h"
#include "policy/ops/autograd.h"

namespace cohort::policy {
namespace {

/// Each of the tokens' choices has a row, and the rows are sorted by expert.
struct Routing {
  at::Tensor order;   // each row's choice
  at::Tensor places;  // [tokens, active]: each choice's row
  at::Tensor ends;    // the row after each expert's
};

Routing route(const at::Tensor& chosen, int64_t experts) {
  const auto [by_row, order] = chosen.flatten().sort(std::optional(true), 0, /*descending=*/false);
  return {order,
          at::empty_like(order)
              .scatter_(0, order, at::arange(order.numel(), order.options()))
              .view(chosen.sizes()),
          at::searchsorted(by_row, at::arange(experts, order.options()), /*out_int32=*/true,
                           /*right=*/true)};
}

/// Applies each expert's matrix to its rows. What is reused lies by token, so the tokens that are
/// missing get a routing of their own.
at::Tensor apply_experts(const Block& block, WeightRole role, const at::Tensor& rows,
                         const at::Tensor& chosen, const Routing& all) {
  const Weight& weight = block.weights[role];
  const auto& reuse = block.batch.reuse;
  if (!reuse) return block.ops.grouped_linear(rows, weight, all.ends);
  const auto compute = [&] {
    const Routing own = route(reuse->missing(chosen), all.ends.numel());
    const at::Tensor sources = reuse->missing(all.places).flatten().index_select(0, own.order);
    return block.ops.grouped_linear(rows.index_select(0, sources), weight, own.ends)
        .index_select(0, own.places.flatten())
        .unflatten(0, own.places.sizes());
  };
  const at::Tensor by_token = reuse->output({block.layer, role}, compute);
  return block.ops.as_grouped_linear(by_token.flatten(0, 1).index_select(0, all.order), rows,
                                     weight, all.ends);
}

}  // namespace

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

  const Routing routing = route(chosen, all.count);
  const at::Tensor& places = routing.places;
  const at::Tensor rows = with_backward(
      normed.detach().index_select(0, routing.order.div(all.active, "floor")), {normed},
      [&own = ops, places](const at::Tensor& grad) -> Grads {
        return {own.sum_rows(grad, places, places.new_ones(places.sizes(), at::kFloat))};
      });

  const at::Tensor inner =
      ops.glu(apply_experts(*this, kExpertsGateUp, rows, chosen, routing), config.mlp.activation);
  return ops.sum_rows(apply_experts(*this, kExpertsDown, inner, chosen, routing), places, shares);
}

}  // namespace cohort::policy
