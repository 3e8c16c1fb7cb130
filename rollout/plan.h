#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "policy/segment.h"
#include "rollout/cache_layout.h"

namespace cohort::rollout {

/// Identifies one sampled token of the run, and so decides its random number.
struct TokenPlace {
  int64_t group;
  int32_t member;    // which of the group's completions
  int32_t position;  // in the completion
};

/// The input of one forward pass, and the tokens to sample from its result.
struct Plan {
  struct NextToken {
    int32_t output;  // an index into `outputs`; the members of a group share their prompt's
    TokenPlace place;
    uint64_t prompt_hash = 0;           // tells apart the prompts of one group
    std::optional<double> temperature;  // in place of the run's
    std::optional<uint64_t> seed;       // in place of the run's, and of the group and the member
    bool follows_image = false;
  };
  /// A prompt, or one of its members.
  struct Owner {
    int64_t group;
    uint64_t prompt_hash;
    std::optional<int32_t> member;
  };
  std::vector<int32_t> ids;
  std::vector<policy::Segment> segments;
  std::vector<int32_t> outputs;  // the rows at which the LM head predicts the next token
  std::vector<NextToken> next_tokens;
  std::vector<policy::Segment> windowed_segments;  // the same, in the windowed pool's slots
  ByPool<PoolChange> cache_changes;
  std::vector<policy::Segment> recurrent_segments;  // the same rows, in the state pool's slots
  std::vector<Owner> owners;                        // of each of `segments`
};

/// A sampled token.
struct Token {
  int32_t id;
  float logprob;
  float entropy;    // of the distribution that it was sampled from
  int64_t version;  // of the weights that sampled it
};

}  // namespace cohort::rollout
