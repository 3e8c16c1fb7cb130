#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "learner/options.h"

namespace cohort::learner {

struct PolicyInputs;
struct TokenLosses;

/// One value of grpo.loss_type. loss.cc has their table, which is all that a new one needs.
struct LossType {
  /// What the sum of the tokens' losses is divided by.
  enum class Average : uint8_t {
    kTokens,       // the tokens of the batch
    kCompletions,  // each completion's own tokens, and then the completions of the batch
    kFixedLength   // the completions of the batch, times rollout.max_completion_length
  };

  std::string_view name;
  Average average;
  TokenLosses (*policy_term)(const PolicyInputs& inputs, const GrpoOptions& options);
  bool takes_delta = false;
};

std::span<const LossType> loss_types();
const LossType& loss_type_of(const GrpoOptions& options);

}  // namespace cohort::learner
