#pragma once

#include <optional>

#include "policy/activation_store.h"
#include "policy/ops/ops.h"
#include "policy/weights.h"

namespace cohort::policy {

/// The ops of a layer whose outputs are worth keeping. With a Reuse they compute only the missing
/// rows, and give the whole output the op's own backward function.
struct CostlyOps {
  const Ops& ops;
  const std::optional<Reuse>& reuse;
  size_t layer;

  /// Leaves the adapter out.
  [[nodiscard]] at::Tensor linear(const Linear& linear, const at::Tensor& input,
                                  const Weight& bias) const;

  /// Applies each expert's matrix to its rows, which `routing` has sorted from `chosen`.
  [[nodiscard]] at::Tensor grouped_linear(const Linear& experts, const at::Tensor& rows,
                                          const at::Tensor& chosen, const Routing& routing) const;

  [[nodiscard]] at::Tensor attention(const Qkv& qkv, const Segments& segments,
                                     const Scoring& scoring) const;

  /// Computes all rows, since the cache needs their keys.
  [[nodiscard]] at::Tensor cached_attention(const at::Tensor& projected, const QkvSteps& steps,
                                            const Segments& segments, const Scoring& scoring,
                                            const KeyValues& cache) const;
};

}  // namespace cohort::policy
