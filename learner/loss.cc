#include "learner/loss.h"

#include <ATen/TensorOperators.h>

#include <algorithm>
#include <array>

#include "learner/loss_type.h"

namespace cohort::learner {

/// What a loss type's term is made of. Each is [tokens].
struct PolicyInputs {
  at::Tensor ratio;
  at::Tensor advantages;
  at::Tensor logprobs;
};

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

TokenLosses clipped_term(const PolicyInputs& inputs, const GrpoOptions& options) {
  const auto& [ratio, advantages, logprobs] = inputs;
  const at::Tensor unclipped =
      (options.delta ? ratio.clamp_max(*options.delta) : ratio) * advantages;
  const at::Tensor clipped =
      ratio.clamp(1 - options.epsilon, 1 + options.epsilon_high.value_or(options.epsilon)) *
      advantages;
  return {.loss = -unclipped.minimum(clipped), .clipped = clipped < unclipped};
}

TokenLosses cispo_term(const PolicyInputs& inputs, const GrpoOptions& options) {
  const auto& [ratio, advantages, logprobs] = inputs;
  const double cap = options.epsilon_high.value_or(5);
  return {.loss = -ratio.detach().clamp_max(cap) * advantages * logprobs,
          .clipped = (ratio > cap).logical_and(advantages > 0)};
}

TokenLosses sapo_term(const PolicyInputs& inputs, const GrpoOptions& /*options*/) {
  const auto& [ratio, advantages, logprobs] = inputs;
  const at::Tensor tau =
      advantages.new_full(advantages.sizes(), 1.05).masked_fill(advantages > 0, 1);
  return {.loss = -4 / tau * (tau * (ratio - 1)).sigmoid() * advantages,
          .clipped = advantages.new_zeros(advantages.sizes(), at::kBool)};
}

using Average = LossType::Average;

constexpr std::array kLossTypes = {
    LossType{"grpo", Average::kCompletions, clipped_term, /*takes_delta=*/true},
    LossType{"dapo", Average::kTokens, clipped_term, /*takes_delta=*/true},
    LossType{"dr_grpo", Average::kFixedLength, clipped_term, /*takes_delta=*/true},
    LossType{"cispo", Average::kTokens, cispo_term},
    LossType{"sapo", Average::kCompletions, sapo_term},
};

}  // namespace

std::span<const LossType> loss_types() { return kLossTypes; }

const LossType& loss_type_of(const GrpoOptions& options) {
  return kLossTypes.at(std::ranges::find(kLossTypes, options.loss_type, &LossType::name) -
                       kLossTypes.begin());
}

TokenLosses token_losses(const LossInputs& inputs, const GrpoOptions& options) {
  const at::Tensor lengths =
      completion_sums(inputs.advantages.new_ones(inputs.advantages.sizes()), inputs);
  at::Tensor log_ratio = inputs.logprobs - inputs.old_logprobs;
  if (options.importance_sampling_level == RatioLevel::kSequence)
    log_ratio = completion_sums(log_ratio, inputs) / lengths;
  const at::Tensor ratio = bounded(log_ratio).exp();
  at::Tensor advantages = inputs.advantages;
  if (inputs.teacher_logprobs.defined())
    advantages =
        advantages + inputs.teacher_weight * (inputs.teacher_logprobs - inputs.old_logprobs);

  const LossType& type = loss_type_of(options);
  TokenLosses result = type.policy_term({ratio, advantages, inputs.logprobs}, options);
  result.loss = result.loss * sampler_correction(inputs, options);
  if (options.beta != 0) {
    const at::Tensor distance = bounded(inputs.reference_logprobs - inputs.logprobs);
    result.kl = distance.expm1() - distance;
    if (options.use_bias_correction_kl) result.kl = result.kl * ratio;
    result.loss = result.loss + options.beta * result.kl;
  }
  if (type.average == Average::kCompletions) result.loss = result.loss / lengths;
  if (inputs.entropies.defined())
    result.loss = result.loss - inputs.entropy_weight * inputs.entropies;
  return result;
}

}  // namespace cohort::learner
