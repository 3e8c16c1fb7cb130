#pragma once

#include <cstdint>
#include <vector>

#include "comm/protocol/fields.h"

/// Prompts and completions, as they travel from the text worker to a sampler and on to the learner.
namespace cohort::comm {

using TokenIds = std::vector<int32_t>;

/// The number of an evaluation's first group. Training numbers its groups from 0.
constexpr int64_t kFirstEvalGroup = -(int64_t{1} << 40);

struct Prompt {
  int64_t group = 0;  // the number of its group, in the order of the data over the whole run
  int64_t row = 0;    // its row in the data set
  TokenIds ids;
  COHORT_FIELDS(group, row, ids)

  [[nodiscard]] bool is_eval() const { return group < 0; }
};

/// One sampled sequence. Each vector has one entry for each token.
struct Completion {
  TokenIds ids;
  std::vector<float> logprobs;    // as the sampler computed them
  std::vector<int64_t> versions;  // the version of the weights that sampled the token
  std::vector<bool> mask;         // true for the tokens that the loss covers
  double entropy = 0;             // summed over the tokens
  bool stopped = false;           // it ended at an EOS token, not at the length limit
  COHORT_FIELDS(ids, logprobs, versions, mask, entropy, stopped)
};

/// A prompt with the completions that GRPO compares with each other.
struct Group {
  Prompt prompt;
  std::vector<Completion> completions;
  std::vector<double> advantages;  // one for each completion, or empty until the batch is scored
  COHORT_FIELDS(prompt, completions, advantages)
};

}  // namespace cohort::comm
