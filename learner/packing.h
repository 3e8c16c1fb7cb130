#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "comm/protocol/training.h"
#include "comm/protocol/trajectory.h"
#include "learner/options.h"
#include "policy/segment.h"

namespace cohort::learner {

/// The tokens of one forward pass, with no padding. Each prompt is followed by whole completions
/// that all attend to it. Identical completions of one prompt share their rows.
///
/// If a group with a long prompt takes several micro-batches, it comes first in each, and its
/// prompt is *held*: all but its last token are computed once, with the first of them. Those keys
/// take the first slots of each micro-batch. Row 0 is that last token, which predicts each
/// completion's first.
struct MicroBatch {
  /// The prompt of one of the share's groups, or one of its completions.
  struct Owner {
    size_t group;
    std::optional<size_t> member;
  };

  std::vector<int32_t> ids;
  std::vector<policy::Segment> segments;
  std::vector<Owner> owners;             // of each segment
  std::vector<comm::Images> images;      // of each segment's sequence
  std::vector<int32_t> prompt_to_hold;   // empty but in the first micro-batch of such a group
  bool keeps_prompt = false;             // the next micro-batch attends to the held prompt too
  comm::ExpertIds experts;               // the sampler's, for `ids`
  comm::ExpertIds held_experts;          // and for `prompt_to_hold`
  std::vector<int32_t> unrouted;         // the rows that the sampler never computed
  std::vector<float> copies;             // for each row, the completions that have it
  size_t held_copies = 0;                // the same for each token of `prompt_to_hold`
  std::vector<comm::LossRow> loss_rows;  // for each completion

  // One entry for each prediction: a row, and an id that follows it. No two are the same.
  std::vector<int32_t> outputs;
  std::vector<int32_t> targets;

  // One entry for each token of the loss.
  std::vector<int32_t> predictions;  // the index of the token's prediction
  std::vector<int32_t> completions;  // the index of the first entry of the token's completion
  std::vector<double> advantages;
  std::vector<double> weights;  // of the token's group
  std::vector<double> sampler_logprobs;
};

/// A step's batch, split into minibatches, and each of those into one share for each rank.
struct Shares {
  std::vector<std::vector<comm::Share>> minibatches;  // [minibatch][rank]
  int64_t loss_tokens = 0;  // the unmasked completion tokens of the whole batch
};

/// Splits a batch. A minibatch is consecutive whole groups. Its largest share has as few tokens as
/// can be, and shares may split a group but not a completion. A completion that has no gradient, as
/// its advantage is 0, is left out, but still counts in the loss's denominator.
Shares split_batch(std::vector<comm::Group> groups, const Options& options,
                   int64_t max_completion_length);

/// The most tokens that a group has in memory at once, prompt included, unless one completion alone
/// takes it further. A long prompt still leaves its completions half of `max_tokens`.
constexpr int64_t max_tokens_with(int64_t prompt_tokens, int64_t max_tokens) {
  return std::max(max_tokens, prompt_tokens + (max_tokens / 2));
}

/// Packs a share, in order, into micro-batches of `max_tokens`. A prompt of over an eighth of that
/// is computed once: its group is split only if it fits in no micro-batch, and then by
/// max_tokens_with(). A shorter prompt is repeated in each micro-batch that its group reaches.
std::vector<MicroBatch> pack(std::span<const comm::Group> groups, int64_t max_tokens);

/// Rotates the micro-batches so that the largest comes first, of those that do not continue a held
/// prompt. A GPU's allocator can then serve the others from the blocks that it has cached.
void begin_with_largest(std::vector<MicroBatch>& batches);

}  // namespace cohort::learner
