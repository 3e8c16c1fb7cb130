#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "learner/options.h"

namespace at {
class Tensor;
}  // namespace at

namespace cohort::learner {

// These hold tensors, and so stand in learner/loss_terms.h.
struct LossInputs;
struct LossTerm;
struct TokenLosses;

/// Changes `losses`, and returns each token's value of a metric, or an undefined tensor.
using LossFunction = at::Tensor(const LossInputs& inputs, const Options& options,
                                TokenLosses& losses);

/// A value for each token that costs extra work, and so is computed only if a term reads it.
enum class Column : uint8_t {
  kReferenceLogprobs,  // of the policy that GRPO began with
  kTeacherLogprobs,
  kEntropies,    // of the current policy, with a gradient
  kHighEntropy,  // 1 for the tokens that grpo.top_entropy_quantile keeps, and 0 for the others
};

/// What the sum of the tokens' losses is divided by.
enum class Average : uint8_t {
  kTokens,          // the tokens of the batch
  kUpdateTokens,    // the tokens of the minibatch
  kCompletionSums,  // the completions of the batch
  kCompletions,     // each completion's own tokens, and then the completions of the batch
  kFixedLength      // the completions of the batch, times rollout.max_completion_length
};

/// One value of grpo.loss_type.
struct LossType {
  std::string_view name;
  Average average;
  LossFunction* policy_term;
  bool takes_delta = false;
  std::string_view function;  // in Python, in place of `policy_term`
};

std::span<const LossType> loss_types();
const LossType& loss_type_of(const GrpoOptions& options);

/// The user's or cohort's own, if the loss is written in Python.
std::optional<std::string> loss_function_of(const GrpoOptions& options);

/// What the learner minimises: the terms that a run's options turn on.
class Objective {
 public:
  explicit Objective(Options options);

  [[nodiscard]] Average average() const { return loss_type_of(options_.grpo).average; }
  [[nodiscard]] bool reads(Column column) const;

  /// The routers' balancing loss is no term, as it is no function of log-probs. See
  /// learner/survey.h.
  [[nodiscard]] bool balances_experts() const { return options_.grpo.router_aux_loss_coef != 0; }

  /// Whether a token has a gradient even where its completion's advantage is 0.
  [[nodiscard]] bool trains_every_token() const;

  /// Whether a step has one gradient, of which each group's part depends on no other group, but for
  /// LossInputs::token_weight.
  [[nodiscard]] bool is_sum_over_groups() const;
  /// The names of TokenLosses::metrics.
  [[nodiscard]] std::vector<std::string_view> metrics() const;

  /// The caller sums the losses and multiplies by LossInputs::token_weight.
  [[nodiscard]] TokenLosses token_losses(const LossInputs& inputs) const;

 private:
  Options options_;
  std::vector<const LossTerm*> terms_;
};

}  // namespace cohort::learner
