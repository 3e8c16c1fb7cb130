#include "learner/loss.h"

#include <ATen/TensorOperators.h>

namespace cohort::learner {
namespace {

constexpr double kMaxExponent = 20;  // keeps ratios and their gradients finite
constexpr double kMaxCorrection = 3;

at::Tensor log_ratio(const at::Tensor& numerator, const at::Tensor& denominator) {
  return (numerator - denominator).clamp(-kMaxExponent, kMaxExponent);
}

}  // namespace

TokenLosses token_losses(const LossInputs& inputs, const GrpoOptions& options) {
  const at::Tensor ratio = log_ratio(inputs.logprobs, inputs.old_logprobs).exp();
  const at::Tensor bounded =
      ratio.clamp(1 - options.epsilon, 1 + options.epsilon_high.value_or(options.epsilon));
  const at::Tensor free_gain = ratio * inputs.advantages;
  const at::Tensor bounded_gain = bounded * inputs.advantages;
  // Exactly 1 when the sampler's log-probs are the learner's.
  const at::Tensor correction =
      log_ratio(inputs.old_logprobs, inputs.sampler_logprobs).exp().clamp_max(kMaxCorrection);

  TokenLosses result{.loss = -free_gain.minimum(bounded_gain) * correction,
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
