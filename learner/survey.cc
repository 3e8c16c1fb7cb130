#include "learner/survey.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <cmath>

#include "policy/upload.h"

namespace cohort::learner {
namespace {

at::Tensor sum_over_ranks(const at::Tensor& flat, const comm::Mesh& mesh) {
  const at::Tensor of_replica = mesh.shards.all_reduce(flat, at::kFloat)();
  return mesh.replicas.all_reduce(of_replica, at::kFloat)().cpu();
}

}  // namespace

HighEntropy find_high_entropy(std::span<const at::Tensor> entropies, int64_t first_token,
                              int64_t all_tokens, double quantile, const comm::Mesh& mesh,
                              at::Device device) {
  if (all_tokens == 0) return {};
  at::Tensor all = at::zeros({all_tokens}, at::device(device).dtype(at::kFloat));
  for (const at::Tensor& own : entropies) {
    if (!own.defined()) continue;
    all.narrow(0, first_token, own.numel()).copy_(own);
    first_token += own.numel();
  }
  all = sum_over_ranks(all, mesh);

  // The lowest entropy that reaches torch.quantile's, which interpolates between two.
  const double below = (1 - quantile) * static_cast<double>(all_tokens - 1);
  const auto rank = static_cast<int64_t>(std::ceil(below - 1e-6));
  const auto lowest = std::get<0>(all.kthvalue(rank + 1)).item<double>();
  HighEntropy kept{.tokens = (all >= lowest).sum().item<int64_t>()};
  for (const at::Tensor& own : entropies) kept.masks.push_back(own.defined() ? own >= lowest : own);
  return kept;
}

BalancingLoss balancing_loss(const at::Tensor& loads, const policy::ExpertsConfig& experts,
                             const comm::Mesh& mesh) {
  const at::Tensor all =
      sum_over_ranks(loads.flatten().to(at::kFloat), mesh).view_as(loads).to(at::kDouble);
  const double tokens =
      std::max(1.0, all[0].sum().item<double>() / static_cast<double>(experts.active));
  const at::Tensor gradient = all[0] * static_cast<double>(experts.count) / (tokens * tokens);
  return {gradient.dot(all[1]).item<double>(),
          policy::upload(gradient.to(at::kFloat), loads.device())};
}

}  // namespace cohort::learner
