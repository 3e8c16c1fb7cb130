#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "comm/messages.h"
#include "learner/options.h"
#include "policy/segment.h"

namespace cohort::learner {

/// Whole completions, packed behind one copy of each of their prompts.
struct MicroBatch {
  std::vector<int32_t> ids;
  std::vector<policy::Segment> segments;

  // One entry for each token of the loss.
  std::vector<int32_t> outputs;  // the row that predicts it
  std::vector<int32_t> targets;
  std::vector<int32_t> completions;  // the first entry of its completion
  std::vector<double> advantages;
  std::vector<double> sampler_logprobs;
};

/// A batch, cut for the ranks.
struct Shares {
  std::vector<std::vector<comm::Train>> minibatches;  // each has one request for each rank
  int64_t loss_tokens = 0;
};

/// Minibatches are consecutive whole groups, and their shares are about equal work, cut between
/// completions. Without KL a zero advantage has no gradient: it is left out, and still counts in
/// the weight.
Shares share_out(std::vector<comm::Group> groups, const Options& options,
                 int64_t max_completion_length);

/// Cuts a share, in order, into micro-batches of at most `max_tokens`; a longer sequence goes
/// alone. A group with a long prompt starts a new one if that spares it a cut.
std::vector<MicroBatch> pack(std::span<const comm::Group> groups, int64_t max_tokens);

}  // namespace cohort::learner
