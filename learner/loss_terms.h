#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <functional>
#include <map>
#include <optional>
#include <string_view>
#include <vector>

#include "comm/protocol/algorithm.h"
#include "learner/objective.h"

namespace cohort::learner {

/// The columns that a loss in Python can name.
constexpr std::array<std::pair<std::string_view, Column>, 3> kColumnArguments = {
    {{"ref_logprobs", Column::kReferenceLogprobs},
     {"teacher_logprobs", Column::kTeacherLogprobs},
     {"entropies", Column::kEntropies}}};

/// What the objective gets of one micro-batch, as [tokens] in fp64, but for `completions`.
struct LossInputs {
  at::Tensor logprobs;          // the current policy's, with a gradient
  at::Tensor old_logprobs;      // the learner's, before this batch's first update
  at::Tensor sampler_logprobs;  // recorded when the tokens were sampled
  at::Tensor advantages;
  at::Tensor completions;  // int64: for each token, the index of its completion's first token
  std::map<Column, at::Tensor> columns;  // those that the objective reads

  // Of the minibatch, fixed before it is split among ranks and micro-batches.
  double token_weight = 1;  // of each token's loss
  int64_t loss_tokens = 1;  // that Column::kHighEntropy keeps, if there is that
  double completion_weight = 1;

  at::Tensor group_weights;  // undefined if they are all 1
  std::function<comm::LossComputed(comm::TokenValues)> ask_python;

  /// Gives each token the sum over its completion.
  [[nodiscard]] at::Tensor completion_sums(const at::Tensor& values) const {
    return values.new_zeros(values.sizes())
        .index_add(0, completions, values)
        .index_select(0, completions);
  }
};

/// What the terms work on, one after the other. Each tensor is [tokens].
struct TokenLosses {
  at::Tensor lengths;  // of each token's completion
  at::Tensor ratio;    // of the current probability to the old one
  at::Tensor advantages;
  at::Tensor weights;  // of the policy term
  at::Tensor loss;     // undefined until the policy term
  Average average;
  std::vector<at::Tensor> metrics;  // one for each term that names a metric
};

/// One part of the objective. `kTerms` in objective.cc lists them all.
struct LossTerm {
  LossFunction* apply;
  bool (*is_on)(const Options& options) = [](const Options&) { return true; };
  std::string_view metric;  // in metrics.jsonl, as the mean over the loss's tokens
  std::optional<Column> reads;
  bool trains_every_token = false;
  bool needs_all_groups = false;  // it reads what only the whole minibatch tells, such as its size
};

}  // namespace cohort::learner
