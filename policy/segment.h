#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

namespace cohort::policy {

/// A KV cache is allocated and moved in pages of this many slots.
constexpr int32_t kPageSlots = 32;

/// Past this many keys, a GPU gains by splitting those of one sequence among its blocks.
constexpr int32_t kLongKeys = 1024;

/// A range of consecutive rows or slots.
struct Span {
  int32_t begin = 0;
  int32_t length = 0;

  bool operator==(const Span&) const = default;

  [[nodiscard]] int32_t end() const { return begin + length; }
  [[nodiscard]] Span without_first(int32_t count) const { return {begin + count, length - count}; }
};

/// Consecutive tokens of one sequence in a packed batch. They attend causally to their own
/// sequence, and to all of its prefix: the prompt, which a group's completions share. A slot holds
/// one token's key and value. It is a position in the KV cache when sampling, and a row of the
/// keys when training.
///
/// For example, when a completion's third token is the input of a decoding pass, `tokens` has
/// length 1, `own` has length 3, and `prefix` is the prompt's slots.
struct Segment {
  Span tokens;  // rows of the batch
  Span prefix;  // slots of the group's prompt; empty for the prompt itself
  Span own;     // slots of the sequence so far, of which these tokens take the last

  /// Whether it only fills a row of a CUDA graph's batch. It then has no slots, so it stores
  /// nothing and attends to nothing.
  [[nodiscard]] bool is_padding() const { return own.length == 0; }

  /// The position of the segment's first token, counted from the start of the prompt.
  [[nodiscard]] int32_t first_position() const {
    return prefix.length + own.length - tokens.length;
  }

  /// The slot of the segment's first token. It is negative for padding.
  [[nodiscard]] int32_t first_slot() const { return own.end() - tokens.length; }

  /// The segment of some of these tokens.
  [[nodiscard]] Segment part(Span rows) const {
    return {rows, prefix, {own.begin, own.length - (tokens.end() - rows.end())}};
  }

  /// Leaves out the slots that none of the tokens sees through a window, so those need not exist.
  /// Positions then count from the first slot that is left. A window of 0 is none.
  [[nodiscard]] Segment within(int32_t window) const {
    const int32_t unseen = window > 0 ? std::max(0, first_position() + 1 - window) : 0;
    const int32_t of_prefix = std::min(unseen, prefix.length);
    return {tokens, prefix.without_first(of_prefix), own.without_first(unseen - of_prefix)};
  }
};

/// Consecutive tokens of one sequence, as a recurrence sees them: they take one state to another.
/// States are numbered, in a cache or for one batch.
struct Recurrence {
  static constexpr int32_t kNone = -1;

  Span tokens;           // rows of the batch
  int32_t from = kNone;  // none at the start of a prompt, where the state is 0
  int32_t to = kNone;    // none if nothing follows these tokens
};

}  // namespace cohort::policy
