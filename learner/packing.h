#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "comm/protocol/training.h"
#include "comm/protocol/trajectory.h"
#include "learner/options.h"
#include "policy/segment.h"

namespace cohort::learner {

/// The tokens of one forward pass, with no padding. Each prompt appears once, followed by whole
/// completions that all attend to it.
struct MicroBatch {
  std::vector<int32_t> ids;
  std::vector<policy::Segment> segments;

  // One entry for each token of the loss.
  std::vector<int32_t> outputs;  // the row that predicts the token
  std::vector<int32_t> targets;
  std::vector<int32_t> completions;  // the index of the first entry of the token's completion
  std::vector<double> advantages;
  std::vector<double> sampler_logprobs;
};

/// A step's batch, split into minibatches, and each of those into one share for each rank.
struct Shares {
  std::vector<std::vector<comm::Share>> minibatches;  // [minibatch][rank]
  int64_t loss_tokens = 0;  // the unmasked completion tokens of the whole batch
};

/// Splits a batch. A minibatch is consecutive whole groups. Its shares hold about equally many
/// tokens, and may split a group but not a completion. Without a KL term, a completion with zero
/// advantage has no gradient: it is left out, but still counts in the loss's denominator.
Shares split_batch(std::vector<comm::Group> groups, const Options& options,
                   int64_t max_completion_length);

/// Packs a share, in order, into micro-batches of at most `max_tokens`. A longer sequence gets a
/// micro-batch of its own. A group that spans several micro-batches repeats its prompt in each.
std::vector<MicroBatch> pack(std::span<const comm::Group> groups, int64_t max_tokens);

}  // namespace cohort::learner
