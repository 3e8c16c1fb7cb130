#pragma once

#include "policy/ops/ops.h"

namespace cohort::policy {

/// The steps of a Gated DeltaNet before and after its delta rule, which training and sampling
/// share. A row of `projected` is a token's channels, its output's gates, all b, and then all a.
class AroundDeltaRule {
 public:
  /// `tails` are the convolution's, by state. They are undefined if no token came before the batch.
  AroundDeltaRule(const Ops& ops, const at::Tensor& projected, const DeltaNetWeights& weights,
                  const Recurrences& recurrences, const at::Tensor& tails);

  /// The tails of the states that the batch writes.
  [[nodiscard]] at::Tensor new_tails() const;

  /// Convolves the queries, keys and values with those before them.
  [[nodiscard]] DeltaRule inputs() const;

  /// Normalises the delta rule's output, and gates it.
  [[nodiscard]] at::Tensor finish(const at::Tensor& output) const;

 private:
  const Ops& ops_;
  DeltaNetWeights weights_;
  const Recurrences& recurrences_;
  at::Tensor rows_;  // the table that the convolution reads
  at::Tensor output_gates_;
  at::Tensor rule_gates_;
};

}  // namespace cohort::policy
