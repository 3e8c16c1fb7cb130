#include "rollout/scheduler.h"

#include <gmock/gmock.h>

#include <random>
#include <set>

namespace cohort::rollout {
namespace {

using comm::TokenIds;

constexpr int32_t kEos = 0;

/// The hash of a context, which stands for the keys of its last token.
uint32_t extend(uint32_t context, int32_t id) { return ((context + id + 1) * 2654435761U) >> 3; }

/// A model whose token depends on its whole context, and which stops after about 60.
int32_t next_token(uint32_t context, int32_t member) {
  return static_cast<int32_t>(extend(context, member) % 60);
}

/// One pool of the cache. A slot holds its token's id and the contexts before and
/// after it, so reading one that was lost, overwritten or computed from other ids fails the test.
class SimulatedPool {
 public:
  struct Slot {
    int32_t id = -1;
    uint32_t before = 0;
    uint32_t context = 0;
  };

  void apply(const PoolChange& change) {
    if (change.moves.empty() && change.slots == std::ssize(slots)) return;
    const std::vector<Slot> old = slots;
    if (change.slots != std::ssize(slots)) slots.assign(change.slots, {});
    for (const auto& [from, to] : change.moves) {
      EXPECT_EQ((from.begin | from.length | to) % policy::kPageSlots, 0);
      for (int32_t i = 0; i < from.length; ++i) slots.at(to + i) = old.at(from.begin + i);
      moved += from.length;
    }
  }

  /// Computes the segments through a window of 2 or more, or of 0. Returns the context at each
  /// one's last row.
  std::map<int32_t, uint32_t> run(const TokenIds& ids, const std::vector<policy::Segment>& segments,
                                  int32_t window) {
    std::set<int32_t> written;
    for (const auto& [rows, prefix, own] : segments) {
      const int32_t first = own.end() - rows.length;
      uint32_t context = first > own.begin   ? slots.at(first - 1).context
                         : prefix.length > 0 ? slots.at(prefix.end() - 1).context
                                             : 0;
      for (int32_t i = 0; i < rows.length; ++i) {
        const int32_t id = ids.at(rows.begin + i);
        slots.at(first + i) = {id, context, extend(context, id)};
        context = slots[first + i].context;
        if (!written.insert(first + i).second) ADD_FAILURE() << "two tokens share a slot";
      }
    }
    std::map<int32_t, uint32_t> contexts;
    for (const policy::Segment& segment : segments) {
      const auto [rows, prefix, own] = segment.within(window);
      const uint32_t before =
          window == 0 ? 0 : slots.at((prefix.length > 0 ? prefix : own).begin).before;
      contexts[rows.end() - 1] = read(own, read(prefix, before));
    }
    return contexts;
  }

  std::vector<Slot> slots;
  int64_t moved = 0;

 private:
  [[nodiscard]] uint32_t read(policy::Span span, uint32_t context) const {
    for (int32_t slot = span.begin; slot < span.end(); ++slot) {
      context = extend(context, slots.at(slot).id);
      if (context != slots[slot].context) throw std::logic_error("A slot holds other keys.");
    }
    return context;
  }
};

/// Follows plans as the sampler would.
struct Simulation {
  std::vector<Token> run(const Plan& plan, int32_t window) {
    for (const Pool pool : kPools) pools[pool].apply(plan.cache_changes[pool]);
    computed += std::ssize(plan.ids);
    const std::map<int32_t, uint32_t> contexts = pools[kFullPool].run(plan.ids, plan.segments, 0);
    if (window > 0) {
      EXPECT_EQ(pools[kWindowedPool].run(plan.ids, plan.windowed_segments, window), contexts);
    }
    std::vector<Token> tokens;
    tokens.reserve(plan.next_tokens.size());
    for (const Plan::NextToken& next : plan.next_tokens)
      tokens.push_back({next_token(contexts.at(plan.outputs.at(next.output)), next.place.member)});
    return tokens;
  }

  ByPool<SimulatedPool> pools;
  int64_t computed = 0;
};

/// The turn that a member samples alone, with no cache.
TokenIds turn_after(const TokenIds& prompt, const TokenIds& history, int32_t member,
                    int64_t max_length) {
  uint32_t context = 0;
  for (const TokenIds& ids : {prompt, history}) {
    for (const int32_t id : ids) context = extend(context, id);
  }
  TokenIds turn;
  while (std::ssize(history) + std::ssize(turn) < max_length &&
         (turn.empty() || turn.back() != kEos)) {
    turn.push_back(next_token(context, member));
    context = extend(context, turn.back());
  }
  return turn;
}

/// Episodes of random lengths and turns, which come and pause at random times.
class Episodes {
 public:
  Episodes(int seed, bool is_roomy) : random_(seed), is_roomy_(is_roomy) {
    const int64_t least = whole_pages(kLongestPrompt) + whole_pages(max_length_);
    limits_ = {.slots = is_roomy ? 1 << 20 : least + (int64_t{32} * between(0, 12)),
               .sequences = between(1, 12),
               .prefill_tokens = between(0, 100),
               .headroom = between(1, 40)};
    if (seed % 2 == 1) limits_.shape = {between(2, 70), between(1, 6) / 6.0};
    scheduler_.set_limits(limits_);
  }

  void run() {
    for (int groups = between(1, 5); groups > 0 || !episodes_.empty();) {
      if (groups > 0 && between(0, 20) == 0) add_group(--groups);  // older ones may come later
      if (!paused_.empty() && between(0, 5) == 0) continue_one();
      if (!is_roomy_ && between(0, 100) == 0) {
        scheduler_.invalidate_cache();
        for (SimulatedPool& pool : model.pools)
          std::ranges::fill(pool.slots, SimulatedPool::Slot());
      }
      if (!scheduler_.idle()) run_pass();
      if (testing::Test::HasFailure()) return;
    }
    EXPECT_TRUE(scheduler_.empty()) << "a sequence has leaked";
  }

  Simulation model;
  int64_t distinct_tokens = 0;

 private:
  static constexpr int32_t kLongestPrompt = 90;
  using Name = std::pair<int64_t, int32_t>;

  int32_t between(int32_t low, int32_t high) {
    return std::uniform_int_distribution(low, high)(random_);
  }
  void append_ids(TokenIds& ids, int32_t count) {
    while (count-- > 0) ids.push_back(between(1, 59));
  }

  void add_group(int64_t group) {
    comm::Prompt& prompt = prompts_[group] = {group};
    append_ids(prompt.ids, between(1, kLongestPrompt));
    distinct_tokens += std::ssize(prompt.ids);
    for (int32_t member = between(1, 5); member-- > 0;) {
      episodes_[{group, member}];
      scheduler_.add(prompt, member);
    }
  }

  void continue_one() {
    std::swap(paused_[random_() % paused_.size()], paused_.back());
    const auto [group, member] = paused_.back();
    paused_.pop_back();
    TokenIds& history = episodes_.at({group, member});
    const int64_t length = std::ssize(history);
    if (!is_roomy_ && between(0, 3) == 0) history.resize(between(0, 1) * length / 2);  // a rewrite
    append_ids(history, between(0, 2) * between(0, 20));
    if (std::ssize(history) < max_length_ && between(0, 3) > 0) {
      scheduler_.add(prompts_.at(group), member, history);
      return;
    }
    distinct_tokens += length - 1;
    scheduler_.forget(group, member);
    episodes_.erase({group, member});
  }

  void run_pass() {
    const Plan plan = scheduler_.plan();
    ASSERT_FALSE(plan.ids.empty()) << "it has stalled";
    ASSERT_LT(++passes_, 100'000) << "it goes in circles";
    const auto& [full, windowed, states] = plan.cache_changes;
    ASSERT_LE(limits_.shape.cost({full.slots, windowed.slots, states.slots}),
              static_cast<double>(limits_.slots) + 1e-6);
    ASSERT_LE(std::ssize(plan.outputs), limits_.sequences);
    ASSERT_LE(std::ssize(plan.ids), std::ssize(plan.segments) + limits_.prefill_tokens);
    for (const auto& [group, member, turn] :
         scheduler_.record(plan, model.run(plan, limits_.shape.window))) {
      TokenIds& history = episodes_.at({group, member});
      ASSERT_EQ(turn.ids, turn_after(prompts_.at(group).ids, history, member, max_length_));
      ASSERT_EQ(turn.stopped, turn.ids.back() == kEos);
      history.insert(history.end(), turn.ids.begin(), turn.ids.end());
      paused_.emplace_back(group, member);
    }
  }

  std::mt19937 random_;
  bool is_roomy_;
  int64_t max_length_ = between(1, 200);
  Limits limits_;
  Scheduler scheduler_{max_length_, {{kEos}}};
  std::map<int64_t, comm::Prompt> prompts_;
  std::map<Name, TokenIds> episodes_;  // each one's ids so far
  std::vector<Name> paused_;
  int64_t passes_ = 0;
};

TEST(Scheduler, WithAnyLengthsPausesAndBudgetsEachSequenceGetsItsOwnContextAndEnds) {
  for (int seed = 0; seed < 300 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Episodes(seed, /*is_roomy=*/false).run();
  }
}

TEST(Scheduler, WithRoomEachTokenIsComputedOnceAcrossPausesAndMoves) {
  int64_t moved = 0;
  for (int seed = 0; seed < 50; ++seed) {
    SCOPED_TRACE(seed);
    Episodes episodes(seed, /*is_roomy=*/true);
    episodes.run();
    EXPECT_EQ(episodes.model.computed, episodes.distinct_tokens);
    moved += episodes.model.pools[kWindowedPool].moved;
  }
  EXPECT_GT(moved, 0);
}

/// Makes one pass in which no sequence stops, and returns its plan.
Plan advance(Scheduler& scheduler) {
  Plan plan = scheduler.plan();
  scheduler.record(plan, std::vector<Token>(plan.next_tokens.size(), {7}));
  return plan;
}

Scheduler with_one_group(int64_t max_length, const Limits& limits, int32_t members) {
  Scheduler scheduler(max_length, {});
  scheduler.set_limits(limits);
  for (int32_t member = 0; member < members; ++member) scheduler.add({.ids = {5}}, member);
  return scheduler;
}

TEST(Scheduler, TheCacheFollowsTheTokensAndNotTheirLimit) {
  Scheduler low = with_one_group(400, {1 << 20, 8}, 8);
  Scheduler high = with_one_group(16000, {1 << 20, 8}, 8);
  int64_t moved = 0;
  for (int64_t length = 0; length < 3000; ++length) {
    const PoolChange change = advance(high).cache_changes[kFullPool];
    if (length < 200) {
      ASSERT_EQ(change.slots, advance(low).cache_changes[kFullPool].slots);
    }
    ASSERT_LE(change.slots, 1.4 * 8 * static_cast<double>(length + 160));
    for (const PoolChange::Move& move : change.moves) moved += move.from.length;
  }
  EXPECT_LT(moved, 8 * 3000 * 1500 / 100);  // a hundredth of the keys that attention reads
}

TEST(Scheduler, TheWindowedPoolFollowsTheWindowAndTheBudgetCountsOnThat) {
  // With keys in all layers, eight sequences of 8,000 tokens would cost four times this budget.
  Scheduler scheduler =
      with_one_group(8000, {.slots = 16'000, .sequences = 8, .shape = {512, 5.0 / 6}}, 8);
  for (int64_t length = 0; length < 7000; ++length) {
    const Plan plan = advance(scheduler);
    ASSERT_EQ(plan.next_tokens.size(), 8) << length;
    ASSERT_LE(plan.cache_changes[kWindowedPool].slots, 1.3 * 8 * (512 + 192));
  }
}

TEST(Scheduler, TheYoungestGivesWayAndOneThatCannotFitAloneIsRefused) {
  Scheduler scheduler = with_one_group(1000, {.slots = 160, .sequences = 2, .headroom = 1}, 2);
  for (int length = 0; length <= 128; ++length) {
    const Plan plan = advance(scheduler);
    ASSERT_EQ(plan.next_tokens.size(), length < 62 ? 2 : 1) << length;
    ASSERT_EQ(plan.next_tokens[0].place.member, 0);
  }
  EXPECT_THAT([&] { scheduler.plan(); },
              testing::ThrowsMessage<std::runtime_error>(
                  testing::HasSubstr("room for 160 tokens, but one sequence needs 192")));
}

TEST(Scheduler, HasRoomWhileBothRowsAndSlotsAreLeft) {
  EXPECT_EQ(with_one_group(64, {1 << 20, 20}, 8).room(32, 4), 12);
  // Seven eighths of the cache hold the group's 32 + 8 × 64 slots, and two of 96 + 4 × 64.
  EXPECT_EQ(with_one_group(64, {1440, 100}, 8).room(96, 4), 8);
  EXPECT_EQ(with_one_group(64, {512, 100}, 8).room(96, 4), 0);
}

}  // namespace
}  // namespace cohort::rollout
