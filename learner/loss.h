#pragma once

#include <ATen/core/Tensor.h>

#include "learner/options.h"

namespace cohort::learner {

/// The inputs of the loss for one micro-batch. Each is [tokens], and all but `completions` are
/// fp64.
struct LossInputs {
  at::Tensor logprobs;            // the current policy's, with a gradient
  at::Tensor old_logprobs;        // the learner's, before this batch's first update
  at::Tensor sampler_logprobs;    // recorded when the tokens were sampled
  at::Tensor reference_logprobs;  // undefined when beta is 0
  at::Tensor advantages;
  at::Tensor completions;       // int64: for each token, the index of its completion's first token
  at::Tensor teacher_logprobs;  // undefined without a teacher
  double teacher_weight = 0;
  at::Tensor entropies;       // the current policy's, with a gradient; undefined without a bonus
  double entropy_weight = 0;  // of each, relative to a token's loss
};

/// The loss and its metrics, each [tokens]. The caller sums the losses and multiplies by one
/// weight, which is fixed before the batch is split among ranks and micro-batches.
struct TokenLosses {
  at::Tensor loss;
  at::Tensor kl;       // undefined when beta is 0
  at::Tensor clipped;  // bool: whether the token's ratio was clipped
};

/// The policy loss of `options.loss_type`, times the importance-sampling correction for the
/// sampler's log-probs, plus beta times the KL estimate, less the entropy bonus.
///
/// A teacher adds its log-prob less the old one to a token's advantage. On policy, that makes the
/// policy gradient an estimate of the gradient of the KL divergence from the teacher at that token.
TokenLosses token_losses(const LossInputs& inputs, const GrpoOptions& options);

}  // namespace cohort::learner
