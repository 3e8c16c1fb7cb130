#pragma once

#include <ATen/core/Tensor.h>

#include "policy/ops/ops.h"

/// Wrappers for LibTorch's variable-length flash attention. They assert its preconditions, few of
/// which it checks itself.
namespace cohort::policy::gpu::flash {

/// Where each packed sequence's queries and keys lie, in int32 tensors. A causal mask aligns a
/// sequence's last query with its last key.
struct Sequences {
  at::Tensor query_starts;  // [sequences + 1]; they cover the queries
  at::Tensor key_starts;    // [sequences + 1]
  at::Tensor key_counts;    // [sequences], or undefined; with it the starts may repeat or go back
  int64_t max_queries;      // an upper bound on the queries of one sequence
  int64_t max_keys;         // an upper bound on the keys of one sequence
  bool is_causal;
  int32_t window;  // if causal: the keys that a query sees, its own included; 0 means all
  double score_divisor;
};

struct Attended {
  at::Tensor output;    // [tokens, heads, head_dim]
  at::Tensor log_sums;  // [heads, tokens], fp32: the scores' logsumexp; infinite with no key
};

/// Whether flash attention has kernels for such heads.
inline bool takes(at::ScalarType dtype, int64_t head_dim) {
  return dtype != at::kFloat && head_dim % 8 == 0 && head_dim <= 256;
}

Attended forward(const Qkv& qkv, const Sequences& sequences);

/// Returns the gradients of the query, key and value. Each key must be in exactly one sequence.
Qkv backward(const at::Tensor& grad, const Qkv& qkv, const Attended& attended,
             const Sequences& sequences);

}  // namespace cohort::policy::gpu::flash
