#pragma once

#include <cstdint>

namespace cohort::policy {

struct Span {
  int32_t begin = 0;
  int32_t length = 0;

  [[nodiscard]] int32_t end() const { return begin + length; }
};

/// A run of packed tokens. It sees itself causally, and all of its prefix. Keys lie in numbered
/// slots: those of a KV cache, or else the rows of the batch.
struct Segment {
  Span tokens;  // rows of the batch
  Span prefix;  // slots of the group's prompt; empty for the prompt itself
  Span own;     // slots of the sequence so far, of which these tokens take the last

  [[nodiscard]] int32_t first_position() const {
    return prefix.length + own.length - tokens.length;
  }
  [[nodiscard]] int32_t first_slot() const { return own.end() - tokens.length; }
};

}  // namespace cohort::policy
