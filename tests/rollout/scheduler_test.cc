#include "rollout/scheduler.h"

#include <gtest/gtest.h>

#include <random>

namespace cohort::rollout {
namespace {

using comm::TokenIds;

/// A model whose token depends on its whole context, with 0 and 1 as EOS.
int32_t next_token(const TokenIds& context, int32_t member) {
  uint32_t hash = member;
  for (const int32_t id : context) hash = (hash * 31) + id + 7;
  return static_cast<int32_t>(hash % 11);
}

/// Follows plans as the decoder would, with a cache that holds token ids.
struct Simulation {
  std::vector<Token> run(const Plan& plan) {
    computed += std::ssize(plan.ids);
    std::map<int32_t, TokenIds> contexts;  // by the segment's last row
    for (const policy::Segment& segment : plan.segments) {
      for (int32_t i = 0; i < segment.tokens.length; ++i) {
        cache.at(segment.first_slot() + i) = plan.ids.at(segment.tokens.begin + i);
      }
    }
    for (const policy::Segment& segment : plan.segments) {
      for (const policy::Span span : {segment.prefix, segment.own}) {
        for (int32_t slot = span.begin; slot < span.end(); ++slot) {
          contexts[segment.tokens.end() - 1].push_back(cache.at(slot));
        }
      }
    }
    std::vector<Token> tokens;
    tokens.reserve(plan.next_tokens.size());
    for (const auto& [output, place] : plan.next_tokens) {
      tokens.push_back({next_token(contexts.at(plan.outputs.at(output)), place.member)});
    }
    return tokens;
  }

  TokenIds cache;
  int64_t computed = 0;
};

void expect_as_if_alone(const comm::Group& group, int64_t max_length) {
  for (int32_t member = 0; member < std::ssize(group.completions); ++member) {
    TokenIds context = group.prompt.ids;
    TokenIds expected;
    while (std::ssize(expected) < max_length && (expected.empty() || expected.back() > 1)) {
      expected.push_back(next_token(context, member));
      context.push_back(expected.back());
    }
    const comm::Completion& completion = group.completions[member];
    EXPECT_EQ(completion.ids, expected);
    EXPECT_EQ(completion.stopped, expected.back() <= 1);  // in the last slot too
    EXPECT_EQ(completion.mask, std::vector(expected.size(), true));
  }
}

TEST(Scheduler, AnyCacheSizeGivesEachSequenceItsOwnContextAndComputesEachPromptOnce) {
  for (int seed = 0; seed < 200; ++seed) {
    std::mt19937 random(seed);
    const auto between = [&](int32_t low, int32_t high) {
      return std::uniform_int_distribution(low, high)(random);
    };
    const Options options{.num_generations = between(2, 6), .max_completion_length = between(1, 9)};
    const int32_t slots =
        12 + static_cast<int32_t>(options.max_completion_length) + between(0, seed);
    Scheduler scheduler(options, {0, 1});
    scheduler.grow_cache(slots);
    const int count = between(1, 9);
    for (int group = 0; group < count; ++group) {
      scheduler.add({.group = group, .ids = TokenIds(between(1, 12), between(2, 10))});
    }

    Simulation model{TokenIds(slots)};
    int finished = 0;
    int64_t needed = 0;
    while (!scheduler.idle()) {
      const Plan plan = scheduler.plan();
      ASSERT_FALSE(plan.ids.empty()) << "stalled with seed " << seed;
      for (const comm::Group& group : scheduler.record(plan, model.run(plan))) {
        expect_as_if_alone(group, options.max_completion_length);
        ++finished;
        needed += std::ssize(group.prompt.ids);
        for (const auto& completion : group.completions) needed += std::ssize(completion.ids) - 1;
      }
    }
    EXPECT_EQ(finished, count);
    EXPECT_EQ(model.computed, needed);
  }
}

TEST(Scheduler, ARefillRestoresEveryContextInACacheThatWasWipedOrHasGrown) {
  for (int seed = 0; seed < 100; ++seed) {
    std::mt19937 random(seed);
    const Options options{.num_generations = 3, .max_completion_length = 9};
    Scheduler scheduler(options, {0, 1});
    Simulation model;
    int finished = 0;
    for (int group = 0; group < 8 || !scheduler.idle();) {
      if (group < 8 && (scheduler.idle() || random() % 3 == 0)) {
        scheduler.add({.group = group++, .ids = TokenIds(1 + (random() % 900), 2 + (seed % 9))});
      }
      const auto needed = static_cast<int32_t>(scheduler.demand().needed);
      if (needed > scheduler.slots() || random() % 4 == 0) {
        scheduler.grow_cache(std::max(needed, scheduler.slots() + 200));
        model.cache.assign(scheduler.slots(), -1);
        for (const Plan& plan : scheduler.plan_refill()) EXPECT_TRUE(model.run(plan).empty());
      }
      const Plan plan = scheduler.plan();
      for (const comm::Group& done : scheduler.record(plan, model.run(plan))) {
        expect_as_if_alone(done, options.max_completion_length);
        ++finished;
      }
    }
    EXPECT_EQ(finished, 8);
  }
}

TEST(Scheduler, WaitingWorkTakesTheSlotsOfASequenceThatEnds) {
  Scheduler scheduler({.num_generations = 3, .max_completion_length = 10}, {0});
  scheduler.grow_cache(21);
  scheduler.add({.ids = {5}});
  scheduler.record(scheduler.plan(), std::vector<Token>(3, {7}));
  const Plan first = scheduler.plan();
  ASSERT_EQ(first.next_tokens.size(), 2);
  scheduler.record(first, std::vector<Token>{{0}, {7}});
  const Plan second = scheduler.plan();
  ASSERT_EQ(second.next_tokens.size(), 2);
  EXPECT_EQ(second.next_tokens[1].place.member, 2);
}

TEST(Scheduler, WantsNoSlotsForCompletionsThatAPassCannotRun) {
  Scheduler scheduler({.num_generations = 8, .max_completion_length = 100}, {});
  for (int64_t group = 1; group <= 50; ++group) {
    scheduler.add({.group = group, .ids = TokenIds(10)});
    EXPECT_EQ(scheduler.demand().wanted, (10 * group) + (100 * std::min<int64_t>(8 * group, 256)));
  }
}

}  // namespace
}  // namespace cohort::rollout
