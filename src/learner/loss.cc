#include "learner/loss.h"

#include <ATen/TensorOperators.h>

namespace cohort::learner {
namespace {

constexpr double kMaxExponent = 20;  // keeps ratios and their gradients finite

at::Tensor log_ratio(const at::Tensor& numerator, const at::Tensor& denominator) {
  return (numerator - denominator).clamp(-kMaxExponent, kMaxExponent);
}

/// Weighs tokens that other weights sampled. It is exactly 1 where the two log-probs are equal.
at::Tensor correction_of(const LossInputs& inputs, const GrpoOptions& options) {
  using enum Correction;
  const Correction kind = options.correction;
  at::Tensor gaps = inputs.old_logprobs - inputs.sampler_logprobs;
  if (kind == kNone) return gaps.fill_(1);
  if (kind == kSequenceTruncate || kind == kSequenceMask) {
    gaps = gaps.new_zeros(gaps.sizes())
               .index_add_(0, inputs.completions, gaps)
               .index_select(0, inputs.completions);
  }
  const at::Tensor ratio = gaps.clamp(-kMaxExponent, kMaxExponent).exp();
  const bool masks = kind == kTokenMask || kind == kSequenceMask;
  return ratio.masked_fill(ratio > options.correction_max, masks ? 0 : options.correction_max);
}

}  // namespace

TokenLosses token_losses(const LossInputs& inputs, const GrpoOptions& options) {
  const at::Tensor ratio = log_ratio(inputs.logprobs, inputs.old_logprobs).exp();
  const at::Tensor bounded =
      ratio.clamp(1 - options.epsilon, 1 + options.epsilon_high.value_or(options.epsilon));
  const at::Tensor free_gain = ratio * inputs.advantages;
  const at::Tensor bounded_gain = bounded * inputs.advantages;

  TokenLosses result{.loss = -free_gain.minimum(bounded_gain) * correction_of(inputs, options),
                     .clipped = bounded_gain < free_gain};
  if (options.beta != 0) {
    const at::Tensor distance = log_ratio(inputs.reference_logprobs, inputs.logprobs);
    result.kl = distance.expm1() - distance;
    if (options.use_bias_correction_kl) result.kl = result.kl * ratio;
    result.loss = result.loss + options.beta * result.kl;
  }
  return result;
}

}  // namespace cohort::learner
