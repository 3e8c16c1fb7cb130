#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <span>
#include <vector>

#include "comm/messages.h"
#include "policy/segment.h"
#include "rollout/options.h"
#include "rollout/slot_pool.h"

namespace cohort::rollout {

/// Names one token of the run, and so its random number.
struct TokenKey {
  int64_t group;
  int32_t member;
  int32_t position;  // in the completion
};

/// One forward pass, and the tokens to draw from it.
struct Plan {
  struct Draw {
    int32_t output;  // an index into `outputs`; the members of a group share their prompt's
    TokenKey key;
  };
  std::vector<int32_t> ids;
  std::vector<policy::Segment> segments;
  std::vector<int32_t> outputs;  // rows whose successors are drawn
  std::vector<Draw> draws;
};

struct Token {
  int32_t id;
  float logprob;
  float entropy;
  int64_t version;
};

/// Continuous batching, with no tensors. A prompt is computed once, and its slots serve its whole
/// group. A sequence that ends leaves at once, and waiting work takes its slots.
class Scheduler {
 public:
  /// In cache slots, for the groups that are not finished.
  struct Demand {
    int64_t wanted = 0;  // to run as many at once as a pass takes
    int64_t needed = 0;  // for the longest prompt with one completion
  };

  Scheduler(const Options& options, comm::TokenIds eos_ids);

  void add(comm::Prompt prompt) { prompts_.push_back(std::move(prompt)); }
  [[nodiscard]] bool idle() const { return prompts_.empty() && groups_.empty(); }
  [[nodiscard]] Demand demand() const;

  /// The cache must have the needed slots before a plan is made. It starts with none.
  [[nodiscard]] int32_t slots() const { return pool_.size(); }
  void grow_cache(int32_t slots) { pool_.grow_to(slots); }
  void drop_cache() { pool_ = {}; }  // when idle

  /// Passes that compute all that the cache holds again, in the same slots. They draw nothing.
  [[nodiscard]] std::deque<Plan> plan_refill() const;

  Plan plan();

  /// Takes one token for each of the plan's draws, and returns the groups that they finish.
  std::vector<comm::Group> record(const Plan& plan, std::span<const Token> tokens);

 private:
  struct OpenGroup {
    comm::Group group;
    policy::Span prompt_slots;
    int64_t unfinished;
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
  std::deque<comm::Prompt> prompts_;
  std::map<int64_t, OpenGroup> groups_;
  std::deque<Sequence> waiting_;  // they have their first token, but no slots
  std::vector<Sequence> running_;
};

}  // namespace cohort::rollout
