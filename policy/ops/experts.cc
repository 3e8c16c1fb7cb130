// The ops of a mixture of experts in plain ATen.
#include "policy/ops/experts.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/searchsorted.h>

#include "policy/ops/ops.h"

namespace cohort::policy {

ExpertChoices with_shares(const at::Tensor& experts, const at::Tensor& logits, bool renormalizes) {
  const at::Tensor wide = logits.to(at::kFloat);
  return {experts,
          renormalizes ? wide.gather(1, experts).softmax(1) : wide.softmax(1).gather(1, experts)};
}

ExpertChoices Ops::choose_experts(const at::Tensor& logits, int64_t active,
                                  bool renormalizes) const {
  const at::Tensor ranking = logits.detach().argsort(/*stable=*/true, 1, /*descending=*/true);
  return with_shares(ranking.slice(1, 0, active).contiguous(), logits, renormalizes);
}

Routing Ops::route(const at::Tensor& chosen, int64_t experts) const {
  const auto [by_row, order] = chosen.flatten().sort(std::optional(true), 0, /*descending=*/false);
  return {order, order.div(chosen.size(1), "floor"),
          at::empty_like(order)
              .scatter_(0, order, at::arange(order.numel(), order.options()))
              .view(chosen.sizes()),
          at::searchsorted(by_row, at::arange(experts, order.options()), /*out_int32=*/true,
                           /*right=*/true)};
}

at::Tensor Ops::sum_rows(const at::Tensor& rows, const at::Tensor& places,
                         const at::Tensor& weights) const {
  const at::Tensor terms = rows.index_select(0, places.flatten()).unflatten(0, places.sizes());
  return terms.mul(weights.unsqueeze(2)).sum(1).to(dtype());
}

}  // namespace cohort::policy
