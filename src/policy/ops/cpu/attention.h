#pragma once

#include <cstdint>
#include <span>

#include "policy/ops/cpu/matrix.h"
#include "policy/segment.h"

namespace cohort::policy::cpu {

/// Two vectors of the widest instruction set. Slots and head sizes are padded to a multiple.
constexpr int64_t kTile = 32;

/// One vector per slot and KV head, in two layouts. Padding holds zeros.
struct Slots {
  void* tiles;  // [slots / kTile, kv_heads, head_dim, kTile]: for dot products with queries
  void* rows;   // [slots, kv_heads, padded head_dim]: for weighted sums
};

struct Attention {
  Matrix query;  // [tokens, heads · head_dim], in the dtype of the slots
  int64_t head_dim;
  int64_t kv_heads;
  std::span<const Segment> segments;
  Slots keys;    // forward needs their tiles; backward both layouts
  Slots values;  // forward needs their rows; backward their tiles

  [[nodiscard]] int64_t heads() const { return query.columns / head_dim; }
};

/// Scores and sums run over keys in order of position, wherever their slots lie, so a token gets
/// the same bits when it is decoded as when it is trained on.
struct AttentionKernels {
  /// Copies each token's [kv_heads, head_dim] to its slot, in each layout that is not null.
  void (*write_slots)(const Attention& attention, const Matrix& input, const Slots& slots);

  void (*forward)(const Attention& attention, const Matrix& out);

  /// Slots must be rows of the batch. The key's and value's gradients are zeroed fp32 of
  /// [heads, tokens · padded head_dim], which the caller sums over each group of heads.
  void (*backward)(const Attention& attention, const Matrix& grad, const Matrix& query_grad,
                   const Matrix& key_grads, const Matrix& value_grads);
};

/// Those of the present instruction set.
const AttentionKernels& attention();

}  // namespace cohort::policy::cpu
