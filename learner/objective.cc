#include "learner/objective.h"

#include <ATen/TensorOperators.h>

#include <algorithm>
#include <array>

#include "learner/loss_terms.h"
#include "learner/python_loss.h"

namespace cohort::learner {
namespace {

/// Keeps ratios and their gradients finite.
at::Tensor bounded(const at::Tensor& exponent) { return exponent.clamp(-20, 20); }

// The policy terms, of which grpo.loss_type chooses one. Each returns where it has clipped.

at::Tensor ppo_clip(const LossInputs& /*inputs*/, const Options& options, TokenLosses& losses) {
  const GrpoOptions& grpo = options.grpo;
  const at::Tensor& ratio = losses.ratio;
  const at::Tensor unclipped =
      (grpo.delta ? ratio.clamp_max(*grpo.delta) : ratio) * losses.advantages;
  const at::Tensor clipped =
      ratio.clamp(1 - grpo.epsilon, 1 + grpo.epsilon_high.value_or(grpo.epsilon)) *
      losses.advantages;
  losses.loss = -unclipped.minimum(clipped);
  return clipped < unclipped;
}

at::Tensor cispo(const LossInputs& inputs, const Options& options, TokenLosses& losses) {
  const double cap = options.grpo.epsilon_high.value_or(5);
  losses.loss = -losses.ratio.detach().clamp_max(cap) * losses.advantages * inputs.logprobs;
  return (losses.ratio > cap).logical_and(losses.advantages > 0);
}

at::Tensor sapo(const LossInputs& /*inputs*/, const Options& options, TokenLosses& losses) {
  const at::Tensor& advantages = losses.advantages;
  const at::Tensor tau = advantages.new_full(advantages.sizes(), options.grpo.sapo_temperature_neg)
                             .masked_fill(advantages > 0, options.grpo.sapo_temperature_pos);
  losses.loss = -4 / tau * (tau * (losses.ratio - 1)).sigmoid() * advantages;
  return advantages.new_zeros(advantages.sizes(), at::kBool);
}

constexpr std::array kLossTypes = {
    LossType{"grpo", Average::kCompletions, ppo_clip, /*takes_delta=*/true},
    LossType{"dapo", Average::kTokens, ppo_clip, /*takes_delta=*/true},
    LossType{"dr_grpo", Average::kFixedLength, ppo_clip, /*takes_delta=*/true},
    LossType{"bnpo", Average::kUpdateTokens, ppo_clip, /*takes_delta=*/true},
    LossType{"luspo", Average::kCompletionSums, ppo_clip, /*takes_delta=*/true},
    LossType{"cispo", Average::kTokens, cispo},
    LossType{"sapo", Average::kCompletions, sapo},
    LossType{.name = "vespo", .average = Average::kTokens, .function = "cohort.losses:vespo"},
};
constexpr LossType kUsersLoss{.average = Average::kTokens};

bool is_in_python(const Options& options) { return loss_function_of(options.grpo).has_value(); }

bool loss_names(const Options& options, std::string_view argument) {
  return std::ranges::count(options.loss_arguments, argument) > 0;
}

// The terms.

/// On policy, this advantage makes the policy gradient an estimate of the gradient of the KL
/// divergence from the teacher at that token.
at::Tensor distil(const LossInputs& inputs, const Options& options, TokenLosses& losses) {
  const at::Tensor kl = inputs.old_logprobs - inputs.columns.at(Column::kTeacherLogprobs);
  losses.advantages = losses.advantages - options.teacher.weight * kl;
  return kl;
}

at::Tensor policy_term(const LossInputs& inputs, const Options& options, TokenLosses& losses) {
  at::Tensor is_clipped = loss_type_of(options.grpo).policy_term(inputs, options, losses);
  losses.loss = losses.loss * losses.weights;
  return is_clipped;
}

at::Tensor negative_log_likelihood(const LossInputs& inputs, const Options& /*options*/,
                                   TokenLosses& losses) {
  losses.loss = -inputs.logprobs;
  return {};
}

/// The importance weights that correct for tokens having been sampled from other probabilities than
/// the learner's old ones. They are exactly 1 where the two log-probs are equal.
at::Tensor correction_weights(const LossInputs& inputs, const GrpoOptions& grpo) {
  using enum Correction;
  const Correction kind = grpo.correction;
  at::Tensor gaps = inputs.old_logprobs - inputs.sampler_logprobs;
  if (kind == kNone) return gaps.new_ones(gaps.sizes());
  if (kind == kSequenceTruncate || kind == kSequenceMask) gaps = inputs.completion_sums(gaps);
  const at::Tensor ratio = bounded(gaps).exp();
  const at::Tensor truncated = ratio.clamp(grpo.correction_min, grpo.correction_max);
  return kind == kTokenMask || kind == kSequenceMask ? ratio.masked_fill(ratio != truncated, 0)
                                                     : truncated;
}

at::Tensor python_term(const LossInputs& inputs, const Options& options, TokenLosses& losses) {
  std::map<std::string, at::Tensor> arguments;
  if (loss_names(options, "correction_weights"))
    arguments["correction_weights"] = correction_weights(inputs, options.grpo);
  apply_python_loss(inputs, std::move(arguments), losses);
  return {};
}

/// DeepSeek-V3.2's mask, of the completions that are penalised and have become unlikely already.
at::Tensor mask_off_policy(const LossInputs& inputs, const Options& options, TokenLosses& losses) {
  const at::Tensor kl =
      inputs.completion_sums(inputs.sampler_logprobs - inputs.logprobs.detach()) / losses.lengths;
  const at::Tensor is_far = kl > options.grpo.off_policy_mask_threshold.value_or(0);
  const at::Tensor is_masked = is_far.logical_and(losses.advantages < 0);
  losses.weights = losses.weights.masked_fill(is_masked, 0);
  return is_masked;
}

at::Tensor mask_low_entropy(const LossInputs& inputs, const Options& /*options*/,
                            TokenLosses& losses) {
  losses.weights = losses.weights * inputs.columns.at(Column::kHighEntropy);
  return {};
}

at::Tensor correct_for_sampler(const LossInputs& inputs, const Options& options,
                               TokenLosses& losses) {
  losses.weights = losses.weights * correction_weights(inputs, options.grpo);
  return {};
}

at::Tensor add_kl(const LossInputs& inputs, const Options& options, TokenLosses& losses) {
  const at::Tensor distance =
      bounded(inputs.columns.at(Column::kReferenceLogprobs) - inputs.logprobs);
  at::Tensor kl = distance.expm1() - distance;
  if (options.grpo.use_bias_correction_kl) kl = kl * losses.ratio;
  losses.loss = losses.loss + options.grpo.beta * kl;
  return kl;
}

/// LossInputs::token_weight does the rest, once it is undone where a loss in Python has turned out
/// to be one for each completion.
at::Tensor divide_by_length(const LossInputs& inputs, const Options& /*options*/,
                            TokenLosses& losses) {
  if (losses.average == Average::kCompletions)
    losses.loss = losses.loss / (losses.lengths * (inputs.token_weight / inputs.completion_weight));
  return {};
}

/// The bonus is a mean over the tokens, whatever the loss type.
at::Tensor reward_entropy(const LossInputs& inputs, const Options& options, TokenLosses& losses) {
  const double weight =
      options.grpo.entropy_coef / (inputs.token_weight * static_cast<double>(inputs.loss_tokens));
  at::Tensor entropies = inputs.columns.at(Column::kEntropies);
  if (const auto mask = inputs.columns.find(Column::kHighEntropy); mask != inputs.columns.end())
    entropies = entropies * mask->second;
  losses.loss = losses.loss - weight * entropies;
  return {};
}

at::Tensor weigh_groups(const LossInputs& inputs, const Options& /*options*/, TokenLosses& losses) {
  if (losses.average != Average::kCompletions) losses.loss = losses.loss * inputs.group_weights;
  return {};
}

/// They apply in this order. One that changes the advantages or the weights goes before
/// `policy_term`. One that adds to the loss, and is averaged with it, goes just before
/// `divide_by_length`.
constexpr std::array kTerms = {
    LossTerm{.apply = distil,
             .is_on = [](const Options& run) { return run.teacher.path.has_value(); },
             .metric = "teacher/kl",
             .reads = Column::kTeacherLogprobs,
             .trains_every_token = true},
    LossTerm{
        .apply = mask_off_policy,
        .is_on = [](const Options& run) { return run.grpo.off_policy_mask_threshold.has_value(); },
        .metric = "off_policy_mask/ratio"},
    LossTerm{.apply = mask_low_entropy,
             .is_on = [](const Options& run) { return run.grpo.top_entropy_quantile < 1; },
             .reads = Column::kHighEntropy,
             .trains_every_token = true,
             .needs_all_groups = true},
    LossTerm{.apply = correct_for_sampler,
             .is_on =
                 [](const Options& run) {
                   return run.grpo.correction != Correction::kNone &&
                          !loss_names(run, "correction_weights");
                 }},
    LossTerm{.apply = policy_term,
             .is_on = [](const Options& run) { return !is_in_python(run) && !run.is_supervised; },
             .metric = "clip_ratio/region_mean"},
    LossTerm{.apply = python_term,
             .is_on = is_in_python,
             .trains_every_token = true,
             .needs_all_groups = true},
    LossTerm{.apply = negative_log_likelihood,
             .is_on = [](const Options& run) { return run.is_supervised; },
             .trains_every_token = true},
    LossTerm{.apply = add_kl,
             .is_on = [](const Options& run) { return run.grpo.beta != 0; },
             .metric = "kl",
             .reads = Column::kReferenceLogprobs,
             .trains_every_token = true},
    LossTerm{.apply = divide_by_length},
    LossTerm{.apply = reward_entropy,
             .is_on = [](const Options& run) { return run.grpo.entropy_coef != 0; },
             .reads = Column::kEntropies,
             .trains_every_token = true,
             .needs_all_groups = true},
    LossTerm{.apply = weigh_groups,
             .is_on = [](const Options& run) { return run.grpo.generation_batches > 1; },
             .needs_all_groups = true},
};

}  // namespace

std::span<const LossType> loss_types() { return kLossTypes; }

const LossType& loss_type_of(const GrpoOptions& options) {
  if (options.has_users_loss()) return kUsersLoss;
  return kLossTypes.at(std::ranges::find(kLossTypes, options.loss_type, &LossType::name) -
                       kLossTypes.begin());
}

std::optional<std::string> loss_function_of(const GrpoOptions& options) {
  if (options.has_users_loss()) return options.loss_type;
  const std::string_view own = loss_type_of(options).function;
  return own.empty() ? std::nullopt : std::optional<std::string>(own);
}

Objective::Objective(Options options) : options_(std::move(options)) {
  for (const LossTerm& term : kTerms) {
    if (term.is_on(options_)) terms_.push_back(&term);
  }
}

bool Objective::reads(Column column) const {
  const auto is_named = [&](const auto& argument) {
    return argument.second == column && loss_names(options_, argument.first);
  };
  return std::ranges::any_of(kColumnArguments, is_named) ||
         std::ranges::any_of(terms_, [&](const LossTerm* term) { return term->reads == column; });
}

bool Objective::trains_every_token() const {
  return balances_experts() || std::ranges::any_of(terms_, &LossTerm::trains_every_token);
}

bool Objective::is_sum_over_groups() const {
  const GrpoOptions& grpo = options_.grpo;
  const bool has_own_advantages =
      std::holds_alternative<Baseline>(grpo.advantage) &&
      grpo.scale_rewards != ScaleRewards::kBatch &&
      grpo.multi_objective_aggregation == Aggregation::kSumThenNormalize;
  return has_own_advantages && grpo.updates_per_step() == 1 && grpo.dynamic_sampling == 0 &&
         !balances_experts() && std::ranges::none_of(terms_, &LossTerm::needs_all_groups);
}

std::vector<std::string_view> Objective::metrics() const {
  std::vector<std::string_view> names;
  for (const LossTerm* term : terms_) {
    if (!term->metric.empty()) names.push_back(term->metric);
  }
  return names;
}

TokenLosses Objective::token_losses(const LossInputs& inputs) const {
  const at::Tensor ones = inputs.advantages.new_ones(inputs.advantages.sizes());
  TokenLosses losses{.lengths = inputs.completion_sums(ones),
                     .advantages = inputs.advantages,
                     .weights = ones,
                     .average = average()};
  at::Tensor log_ratio = inputs.logprobs - inputs.old_logprobs;
  if (options_.grpo.importance_sampling_level == RatioLevel::kSequence)
    log_ratio = inputs.completion_sums(log_ratio) / losses.lengths;
  losses.ratio = bounded(log_ratio).exp();
  for (const LossTerm* term : terms_) {
    const at::Tensor metric = term->apply(inputs, options_, losses);
    if (!term->metric.empty()) losses.metrics.push_back(metric);
  }
  return losses;
}

}  // namespace cohort::learner
