#pragma once

#include <ATen/core/Tensor.h>

#include "learner/options.h"

namespace cohort::learner {

/// Each is [tokens], in fp64.
struct LossInputs {
  at::Tensor logprobs;      // the only one with a gradient
  at::Tensor old_logprobs;  // the learner's, before this batch's first update
  at::Tensor sampler_logprobs;
  at::Tensor reference_logprobs;  // undefined when beta is 0
  at::Tensor advantages;
  at::Tensor completions;  // int64: the first token of each token's completion
};

/// Each is [tokens]. The caller weighs all alike, with a weight that is fixed before the batch is
/// cut.
struct TokenLosses {
  at::Tensor loss;
  at::Tensor kl;  // undefined when beta is 0
  at::Tensor clipped;
};

TokenLosses token_losses(const LossInputs& inputs, const GrpoOptions& options);

}  // namespace cohort::learner
