#pragma once

#include <ATen/core/Tensor.h>

#include <span>
#include <vector>

#include "comm/process_group.h"
#include "policy/model/model_config.h"

/// Two terms of the loss depend on all tokens of an update. A *survey* is a forward pass over them
/// before the gradient's, so that neither depends on how they are split. All ranks must call these.
namespace cohort::learner {

/// The tokens that grpo.top_entropy_quantile keeps.
struct HighEntropy {
  std::vector<at::Tensor> masks;  // by pass
  int64_t tokens = 0;             // of all ranks
};

/// `entropies` are by pass, and undefined for a pass without tokens. This rank's come from
/// `first_token` on, among the `all_tokens` of all ranks.
HighEntropy find_high_entropy(std::span<const at::Tensor> entropies, int64_t first_token,
                              int64_t all_tokens, double quantile, const comm::Mesh& mesh,
                              at::Device device);

/// The Switch Transformer's loss, as transformers has it: over all layers' tokens at once, the
/// experts' count times the sum of each one's share of the choices times its mean probability.
struct BalancingLoss {
  double value = 0;
  at::Tensor gradient;  // [experts]: with respect to any one token's probabilities
};

/// `loads` are this rank's policy::Balance::loads.
BalancingLoss balancing_loss(const at::Tensor& loads, const policy::ExpertsConfig& experts,
                             const comm::Mesh& mesh);

}  // namespace cohort::learner
