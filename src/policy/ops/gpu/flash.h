#pragma once

#include <ATen/core/Tensor.h>

#include "policy/ops/ops.h"

/// LibTorch's flash attention over packed sequences, and the rules that it sets. It checks few of
/// them itself.
namespace cohort::policy::gpu::flash {

/// The tensors are int32. A causal mask aligns each sequence's last query with its last key.
struct Sequences {
  at::Tensor query_starts;  // [sequences + 1]; they cover the queries, and none is empty
  at::Tensor key_starts;    // [sequences + 1]
  at::Tensor key_counts;    // [sequences], or undefined; with it the starts may repeat or go back
  int64_t most_queries;     // this and the next: upper bounds for one sequence
  int64_t most_keys;
  bool is_causal;
};

struct Attended {
  at::Tensor output;    // [tokens, heads, head_dim]
  at::Tensor log_sums;  // [heads, tokens], fp32; infinite where there is no key
};

/// Throws std::invalid_argument for a size of head that it does not take.
Attended forward(const Qkv& qkv, const Sequences& sequences);

/// The sequences must cover the keys, each once.
Qkv backward(const at::Tensor& grad, const Qkv& qkv, const Attended& attended,
             const Sequences& sequences);

}  // namespace cohort::policy::gpu::flash
