#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "comm/messages.h"
#include "policy/segment.h"

namespace cohort::learner {

/// Whole completions, packed behind one copy of each of their prompts.
struct MicroBatch {
  std::vector<int32_t> ids;
  std::vector<policy::Segment> segments;

  // One entry for each token of the loss.
  std::vector<int32_t> outputs;  // the row that predicts it
  std::vector<int32_t> targets;
  std::vector<double> advantages;
  std::vector<double> sampler_logprobs;
};

/// The tokens that the loss covers, whether or not they have a gradient.
int64_t loss_tokens(std::span<const comm::Group> groups);

/// Cuts a batch, in order, into pieces of at most `max_tokens`; a longer sequence goes alone.
/// With `skip_zero_advantage`, completions whose advantage is exactly 0 are left out.
std::vector<MicroBatch> pack(std::span<const comm::Group> groups, int64_t max_tokens,
                             bool skip_zero_advantage);

}  // namespace cohort::learner
