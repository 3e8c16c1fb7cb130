#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <span>
#include <vector>

#include "comm/protocol/trajectory.h"
#include "policy/segment.h"
#include "rollout/options.h"
#include "rollout/slot_pool.h"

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
  };
  std::vector<int32_t> ids;
  std::vector<policy::Segment> segments;
  std::vector<int32_t> outputs;  // the rows at which the LM head predicts the next token
  std::vector<NextToken> next_tokens;
};

/// A sampled token.
struct Token {
  int32_t id;
  float logprob;
  float entropy;    // of the distribution that it was sampled from
  int64_t version;  // of the weights that sampled it
};

/// Continuous batching, with no tensors: the caller asks for a plan(), runs it, and hands the
/// sampled tokens to record(). A group is one prompt with its completions, which are its members. A
/// slot holds one token's keys and values in the KV cache.
///
/// A prompt is prefilled once. That pass samples the first token of every member, and the prompt's
/// slots serve them all until the last one ends. To decode further, a member reserves
/// max_completion_length contiguous slots, so it never runs out and is never preempted. Members
/// that find no room wait. A sequence that ends frees its slots at once.
class Scheduler {
 public:
  /// The size of KV cache that the unfinished groups call for, in slots.
  struct Demand {
    int64_t wanted = 0;  // enough to run as many sequences at once as a pass allows
    int64_t needed = 0;  // the minimum: the longest prompt with one completion
  };

  Scheduler(const Options& options, comm::TokenIds eos_ids);

  void add(comm::Prompt prompt) { prompts_.push_back(std::move(prompt)); }
  [[nodiscard]] bool idle() const { return prompts_.empty() && groups_.empty(); }
  [[nodiscard]] Demand demand() const;

  /// The size of the KV cache. It starts at 0, and must reach Demand::needed before plan().
  [[nodiscard]] int32_t slots() const { return pool_.size(); }
  void grow_cache(int32_t slots) { pool_.grow_to(slots); }
  void drop_cache() { pool_ = {}; }  // only when idle

  /// Plans the passes that recompute all that the KV cache holds, in the same slots, after the
  /// weights changed or the cache was reallocated. They sample nothing. Run them in order: the
  /// prompts come first, since the completions attend to them.
  [[nodiscard]] std::deque<Plan> plan_refill() const;

  /// Plans the next pass. Waiting members take free slots, every running sequence decodes one
  /// token, and, if no member is left waiting, new prompts are prefilled in the same pass.
  Plan plan();

  /// Takes one token for each of `plan.next_tokens`, and returns the groups that they finish.
  std::vector<comm::Group> record(const Plan& plan, std::span<const Token> tokens);

 private:
  struct OpenGroup {
    comm::Group group;
    policy::Span prompt_slots;
    int64_t unfinished;  // members that have not ended
  };
  struct Sequence {
    int64_t group;
    int32_t member;
    policy::Span slots;
  };

  void admit_members();
  void plan_decoding(Plan& plan) const;
  void plan_prompts(Plan& plan);
  [[nodiscard]] bool finished(const comm::Completion& completion) const;

  Options options_;
  int32_t max_length_;
  comm::TokenIds eos_ids_;
  SlotPool pool_;
  std::deque<comm::Prompt> prompts_;  // not yet prefilled
  std::map<int64_t, OpenGroup> groups_;
  std::deque<Sequence> waiting_;  // they have their first token, but no slots
  std::vector<Sequence> running_;
};

}  // namespace cohort::rollout
