#pragma once

#include <cstdint>
#include <span>

#include "policy/ops/cpu/matrix.h"
#include "policy/segment.h"

namespace cohort::policy::cpu {

/// The floats in two vectors of the widest instruction set. The number of slots and the head size
/// are padded to a multiple of it.
constexpr int64_t kTile = 32;
static_assert(kPageSlots % kTile == 0);

/// The keys or the values of a layer, in up to two layouts. A slot holds one token's vector for
/// each KV head. Padding holds zeros.
struct Slots {
  void* tiles;  // [slots / kTile, kv_heads, head_dim, kTile]: for dot products with queries
  void* rows;   // [slots, kv_heads, padded head_dim]: for weighted sums
};

/// The inputs of one attention call.
struct Attention {
  Matrix query;  // [tokens, heads · head_dim], in the dtype of the slots
  int64_t head_dim;
  int64_t kv_heads;
  std::span<const Segment> segments;
  int32_t window;                  // or 0
  float scale;                     // of the scores
  const float* sinks;              // by head, or null
  float* sink_grads;               // the same; backward adds to them
  std::span<const int32_t> ahead;  // as in Segments
  Slots keys;                      // forward needs their tiles; backward both layouts
  Slots values;                    // forward needs their rows; backward their tiles

  [[nodiscard]] int32_t ahead_of(int64_t row) const { return ahead.empty() ? 0 : ahead[row]; }
  [[nodiscard]] int64_t heads() const { return query.columns / head_dim; }
};

/// Causal attention on the CPU. Scores and sums run over keys in order of position, wherever their
/// slots lie, so a token gets the same bits when it is decoded as when it is trained on.
struct AttentionKernels {
  /// Copies the [kv_heads, head_dim] of each token of `written` to its slot, in each layout that is
  /// not null.
  void (*write_slots)(const Attention& attention, std::span<const Segment> written,
                      const Matrix& input, const Slots& slots);

  /// Writes softmax(scale · Q · Kᵀ) · V to `out`, which has the query's shape.
  void (*forward)(const Attention& attention, const Matrix& out);

  /// Computes the gradients. `key_grads` and `value_grads` must be zeroed fp32 of
  /// [heads, slots · padded head_dim]. The caller sums them over the query heads that share a KV
  /// head.
  void (*backward)(const Attention& attention, const Matrix& grad, const Matrix& query_grad,
                   const Matrix& key_grads, const Matrix& value_grads);
};

/// The kernels for the instruction set in use.
const AttentionKernels& attention();

}  // namespace cohort::policy::cpu
