#include "learner/loss.h"

#include <ATen/TensorOperators.h>

namespace cohort::learner {
namespace {

constexpr double kMaxExponent = 20;  // keeps ratios and their gradients finite

at::Tensor bounded(const at::Tensor& exponent) {
  return exponent.clamp(-kMaxExponent, kMaxExponent);
}

/// Gives each token the sum over its completion.
at::Tensor completion_sums(const at::Tensor& values, const LossInputs& inputs) {
  return values.new_zeros(values.sizes())
      .index_add(0, inputs.completions, values)
      .index_select(0, inputs.completions);
}

/// The importance weight that corrects for tokens having been sampled from other probabilities than
/// the learner's old ones. It is exactly 1 where the two log-probs are equal.
at::Tensor sampler_correction(const LossInputs& inputs, const GrpoOptions& options) {
  using enum Correction;
  const Correction kind = options.correction;
  at::Tensor gaps = inputs.old_logprobs - inputs.sampler_logprobs;
  if (kind == kNone) return gaps.fill_(1);
  if (kind == kSequenceTruncate || kind == kSequenceMask) gaps = completion_sums(gaps, inputs);
  const at::Tensor ratio = bounded(gaps).exp();
  const bool masks = kind == kTokenMask || kind == kSequenceMask;
  return ratio.masked_fill(ratio > options.correction_max, masks ? 0 : options.correction_max);
}

TokenLosses policy_terms(const at::Tensor& ratio, const LossInputs& inputs,
                         const GrpoOptions& options) {
  const at::Tensor& advantages = inputs.advantages;
  if (options.loss_type == LossType::kCispo) {
    const double cap = options.epsilon_high.value_or(5);
    return {.loss = -ratio.detach().clamp_max(cap) * advantages * inputs.logprobs,
            .clipped = (ratio > cap).logical_and(advantages > 0)};
  }
  if (options.loss_type == LossType::kSapo) {
    const at::Tensor tau =
        advantages.new_full(advantages.sizes(), 1.05).masked_fill(advantages > 0, 1);
    return {.loss = -4 / tau * (tau * (ratio - 1)).sigmoid() * advantages,
            .clipped = advantages.new_zeros(advantages.sizes(), at::kBool)};
  }
  const at::Tensor unclipped = ratio * advantages;
  const at::Tensor clipped_objective =
      ratio.clamp(1 - options.epsilon, 1 + options.epsilon_high.value_or(options.epsilon)) *
      advantages;
  return {.loss = -unclipped.minimum(clipped_objective), .clipped = clipped_objective < unclipped};
}

}  // namespace

TokenLosses token_losses(const LossInputs& inputs, const GrpoOptions& options) {
  const at::Tensor lengths =
      completion_sums(inputs.advantages.new_ones(inputs.advantages.sizes()), inputs);
  at::Tensor log_ratio = inputs.logprobs - inputs.old_logprobs;
  if (options.importance_sampling_level == RatioLevel::kSequence)
    log_ratio = completion_sums(log_ratio, inputs) / lengths;
  const at::Tensor ratio = bounded(log_ratio).exp();

  TokenLosses result = policy_terms(ratio, inputs, options);
  result.loss = result.loss * sampler_correction(inputs, options);
  if (options.beta != 0) {
    const at::Tensor distance = bounded(inputs.reference_logprobs - inputs.logprobs);
    result.kl = distance.expm1() - distance;
    if (options.use_bias_correction_kl) result.kl = result.kl * ratio;
    result.loss = result.loss + options.beta * result.kl;
  }
  if (options.averages_completions()) result.loss = result.loss / lengths;
  return result;
}

}  // namespace cohort::learner
