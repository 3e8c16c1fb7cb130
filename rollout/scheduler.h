#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "comm/protocol/trajectory.h"
#include "comm/protocol/turns.h"
#include "policy/sequence.h"
#include "rollout/cache_layout.h"
#include "rollout/limits.h"
#include "rollout/plan.h"
#include "rollout/stop_rule.h"

namespace cohort::rollout {

/// What one member of a group sampled, from Scheduler::add() until it stopped.
struct Turn {
  int64_t group;
  int32_t member;
  comm::Completion completion;
};

/// Continuous batching, with no tensors: the caller asks for a plan(), runs it, and hands the
/// sampled tokens to record(). A sequence is one member of a group, and the group's prompt lies in
/// the KV cache once for all of them. Members of one group that have other prompts share those.
///
/// A pass computes the ids that lack their keys, and a sequence whose last id is among them gets
/// its next token. That one rule covers decoding, prefilling in chunks, and recomputing after a
/// preemption or with new weights.
///
/// A sequence holds slots for its ids and some headroom. When the running sequences outgrow the
/// cache, the youngest are preempted: they lose their slots, and wait. The oldest always runs, so
/// every sequence ends.
class Scheduler {
 public:
  /// `max_length` limits the ids of a sequence after its prompt.
  Scheduler(int64_t max_length, StopRule stop_rule);

  /// Call it before plan(). The cache does not shrink below what it has grown to.
  void set_limits(const Limits& limits);

  /// Queues a member to sample a turn, which follows the prompt and `history`. At the turn's end
  /// the member pauses, and keeps its keys while there is room. Added again, it computes only the
  /// part of its new history that differs from the ids it had.
  void add(const comm::Prompt& prompt, int32_t member, comm::TokenIds history = {},
           comm::TurnOptions options = {});

  /// Drops a group's paused members, or just one of them, which will not be continued.
  void forget(int64_t group, std::optional<int32_t> member = {});

  /// Declares all keys out of date, since the weights have changed.
  void invalidate_cache();

  /// Whether there is nothing to sample.
  [[nodiscard]] bool idle() const { return unfinished_ == 0; }
  /// Whether no member is paused either.
  [[nodiscard]] bool empty() const { return groups_.empty(); }
  /// Starts the cache anew, from no slots. The scheduler must be empty().
  void release_cache() { layout_ = {}; }

  /// How many more sequences could start now, in groups of `members` with such a prompt.
  [[nodiscard]] int64_t room(int64_t prompt_tokens, int64_t members) const;

  /// The most ids that a sequence may have after such a prompt, if it has the cache to itself.
  [[nodiscard]] int64_t longest_after(int64_t prompt_tokens) const;

  /// Plans the next pass. Throws if the cache cannot hold even one sequence with its prompt.
  Plan plan();

  /// The sequence of the owner of one of a plan's segments. Call it before record().
  [[nodiscard]] policy::Sequence sequence_of(const Plan::Owner& owner) const;

  /// Takes the experts that the plan's ids were given, which its turns will carry. An id keeps
  /// those of its first pass, from which the next token was sampled. Call it before record().
  void record_experts(const Plan& plan, std::span<const uint8_t> experts);

  /// Takes one token for each of `plan.next_tokens`, and returns the turns that they end.
  std::vector<Turn> record(const Plan& plan, std::span<const Token> tokens);

 private:
  enum class State : uint8_t { kWaiting, kRunning, kPaused };
  struct Sequence {
    comm::TokenIds ids;  // after the prompt
    Allocation allocation;
    State state = State::kWaiting;
    comm::Completion turn;  // the last of the ids: those sampled since add()
    comm::TurnOptions options;
    comm::ExpertIds experts;
    comm::Images images;  // with the prompt's
  };
  using GroupKey = std::pair<int64_t, uint64_t>;  // the group's number, and its prompt's hash
  struct Group {
    comm::TokenIds prompt;
    Allocation allocation;  // of the prompt
    std::map<int32_t, Sequence> members;
    comm::ExpertIds experts;  // of the prompt
    comm::Images images;      // the same
  };
  class Claims;

  [[nodiscard]] int64_t wanted_slots(int64_t length) const;
  [[nodiscard]] int64_t watermark() const;
  void keep_at_most(Allocation& allocation, int64_t tokens) const;
  [[nodiscard]] auto sequences_that_are(State state);
  ByPool<PoolChange> allocate();
  void plan_group(const GroupKey& key, Group& group, Plan& plan) const;
  bool plan_ids(const Plan::Owner& owner, std::span<const int32_t> ids, const Allocation& prefix,
                Allocation& allocation, Plan& plan) const;
  [[nodiscard]] int64_t before_cut_image(const Plan::Owner& owner, int64_t first,
                                         int64_t count) const;
  void drop_empty_groups();

  int64_t max_length_;
  StopRule stop_rule_;
  Limits limits_;
  CacheLayout layout_;
  std::map<GroupKey, Group> groups_;  // oldest first
  int64_t experts_per_token_ = 0;
  int64_t unfinished_ = 0;  // the sequences that wait or run
};

}  // namespace cohort::rollout
