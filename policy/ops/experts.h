#pragma once

#include <ATen/core/Tensor.h>

/// What the ops of a mixture of experts return.
namespace cohort::policy {

/// Both are [tokens, active].
struct ExpertChoices {
  at::Tensor experts;  // int64
  at::Tensor shares;   // fp32: what each one's output is multiplied by
};

/// Each of the tokens' choices has a row, and the rows are sorted by expert.
struct Routing {
  at::Tensor order;   // each row's choice
  at::Tensor tokens;  // each row's token
  at::Tensor places;  // [tokens, active]: each choice's row
  at::Tensor ends;    // int32: the row after each expert's
};

/// Gives experts that are already chosen their shares. The softmax spans only them if it
/// `renormalizes`, and otherwise all.
ExpertChoices with_shares(const at::Tensor& experts, const at::Tensor& logits, bool renormalizes);

}  // namespace cohort::policy
