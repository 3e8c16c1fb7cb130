#pragma once

#include <ATen/core/Tensor.h>

#include "learner/options.h"

namespace cohort::learner {

/// The inputs of the loss for one micro-batch. Each is [tokens], and all but the last are fp64.
struct LossInputs {
  at::Tensor logprobs;            // the current policy's; the only input with a gradient
  at::Tensor old_logprobs;        // the learner's, before this batch's first update
  at::Tensor sampler_logprobs;    // recorded when the tokens were sampled
  at::Tensor reference_logprobs;  // undefined when beta is 0
  at::Tensor advantages;
  at::Tensor completions;  // int64: for each token, the index of its completion's first token
};

/// The loss and its metrics, each [tokens]. The caller sums the losses and multiplies by one
/// weight, which is fixed before the batch is split among ranks and micro-batches.
struct TokenLosses {
  at::Tensor loss;
  at::Tensor kl;       // undefined when beta is 0
  at::Tensor clipped;  // bool: whether the token's ratio was clipped
};

/// The policy loss of `options.loss_type`, times the importance-sampling correction for the
/// sampler's log-probs, plus beta times the KL estimate.
TokenLosses token_losses(const LossInputs& inputs, const GrpoOptions& options);

}  // namespace cohort::learner
