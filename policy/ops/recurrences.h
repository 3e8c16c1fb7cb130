#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "policy/segment.h"

namespace cohort::policy {

enum class KeyLocation : uint8_t;

/// What the layers with a recurrence need to know of a packed batch. Its tensors are on the device,
/// and all but `steps` are int64.
///
/// A state has two parts: the delta rule's matrices, and the *tail*, which is the last inputs of
/// the convolution. The convolution reads a table of rows: one of zeros, then the tails of the
/// `read` states, then the batch's own inputs.
struct Recurrences {
  /// Recurrences that do not depend on each other, from the longest to the shortest, in chunks.
  struct Wave {
    at::Tensor rows;  // [chunks, tokens]: every first chunk, then every second; padding is the
                      // batch's size
    std::vector<int64_t> counts;  // how many have a first chunk, how many a second, and so on
    at::Tensor from;              // [recurrences]
    at::Tensor kept;              // which of them have a state to go `to`
    at::Tensor to;
  };

  std::vector<Recurrence> list;  // each comes after the one that it continues
  int32_t states = 1;            // that a batch without a cache needs; 0 is a held prompt's
  at::Tensor read;               // the states that the batch reads before it writes them
  at::Tensor taps;               // [tokens, taps]: the rows that each token convolves, oldest first
  at::Tensor written;            // the states that it writes
  at::Tensor tails;              // [written, taps - 1]: the rows of their new tails
  std::vector<Wave> waves;       // each comes after those that it continues

  /// [tokens, 2], int32: each token's `from` and `to`. A GPU's decoding pass has only this.
  at::Tensor steps;
};

/// In a cache, a state takes the page of slots with which a segment's `own` or `prefix` begins.
Recurrences index_recurrences(const std::vector<Segment>& segments, KeyLocation keys, int64_t taps,
                              at::Device device);

/// Returns Recurrences::steps for segments in a cache. It is undefined unless each has one token,
/// and none reads a state that another writes.
at::Tensor index_steps(const std::vector<Segment>& segments, at::Device device);

}  // namespace cohort::policy
