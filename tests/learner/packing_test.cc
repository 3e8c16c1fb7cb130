#include "learner/packing.h"

#include <gmock/gmock.h>

#include <cmath>
#include <random>

namespace cohort::learner {
namespace {

using testing::ElementsAre;

comm::Group group(const std::vector<comm::TokenIds>& completions, std::vector<double> advantages) {
  comm::Group result{.prompt = {.ids = {1, 2}}, .advantages = std::move(advantages)};
  for (const comm::TokenIds& ids : completions) {
    result.completions.push_back({.ids = ids,
                                  .logprobs = std::vector<float>(ids.size(), -1),
                                  .mask = std::vector(ids.size(), true)});
  }
  return result;
}

TEST(Pack, SharesThePromptAndTrainsTheClosingEos) {
  const auto batches = pack(std::vector{group({{5, 6, 0}, {0}, {7, 8}}, {1, 2, 3})}, 100);
  ASSERT_EQ(batches.size(), 1);
  EXPECT_THAT(batches[0].ids, ElementsAre(1, 2, 5, 6, 7));
  EXPECT_THAT(batches[0].targets, ElementsAre(5, 6, 0, 0, 7, 8));
  EXPECT_THAT(batches[0].outputs, ElementsAre(1, 2, 3, 1, 1, 4));
  EXPECT_THAT(batches[0].advantages, ElementsAre(1, 1, 1, 2, 3, 3));
}

TEST(Pack, ComputesIdenticalCompletionsOnceAndTrainsOnEach) {
  const MicroBatch batch = pack(std::vector{group({{5, 6}, {5, 7}, {5, 6}}, {1, 2, 3})}, 100).at(0);
  EXPECT_THAT(batch.ids, ElementsAre(1, 2, 5, 5));
  EXPECT_THAT(batch.outputs, ElementsAre(1, 2, 3));
  EXPECT_THAT(batch.targets, ElementsAre(5, 6, 7));
  EXPECT_THAT(batch.predictions, ElementsAre(0, 1, 0, 2, 0, 1));
  EXPECT_THAT(batch.advantages, ElementsAre(1, 1, 2, 2, 3, 3));
}

TEST(Pack, IdenticalCompletionsTakeNoRoom) {
  const comm::TokenIds one = {5, 6, 7, 8};
  const comm::TokenIds other = {8, 7, 6, 5};
  const auto batches = pack(std::vector{group({one, one, one, other, other}, {1, 2, 3, 4, 5})}, 5);
  ASSERT_EQ(batches.size(), 2);
  EXPECT_EQ(batches[0].advantages.size(), 3 * one.size());
}

TEST(Pack, TheLargestMicroBatchCanComeFirstUnlessItContinuesAHeldPrompt) {
  std::vector<MicroBatch> batches = {
      {.ids = {1}}, {.ids = {2}, .prompt_to_hold = {0}, .keeps_prompt = true}, {.ids = {3, 3, 3}}};
  begin_with_largest(batches);
  EXPECT_EQ(batches[0].ids[0], 2);
  EXPECT_EQ(batches[1].ids[0], 3);
  EXPECT_EQ(batches[2].ids[0], 1);
}

TEST(Pack, TheTokenMeanIsTheSameHoweverTheBatchIsCut) {
  const std::vector groups = {group({{5}, {5, 5, 5}}, {4, 1})};
  for (const int64_t limit : {1, 2, 3, 4, 100}) {
    const auto batches = pack(groups, limit);
    EXPECT_EQ(batches.size(), limit < 4 ? 2 : 1);
    double sum = 0;
    for (const MicroBatch& batch : batches) {
      for (const double term : batch.advantages) sum += term;
    }
    EXPECT_EQ(sum * split_batch(groups, {}, 0).minibatches[0][0].token_weight, 1.75);
  }
}

TEST(Pack, CutsAGroupThatWouldFitOnlyWhereItsPromptIsCheapToRepeat) {
  const auto sizes = [](size_t prompt) {
    std::vector groups(2, group(std::vector(4, comm::TokenIds(11)), {1, 1, 1, 1}));
    for (comm::Group& each : groups) {
      each.prompt.ids.resize(prompt);
      for (int32_t member = 0; member < std::ssize(each.completions); ++member)
        each.completions[member].ids[0] = member;
    }
    std::vector<size_t> all;
    for (const MicroBatch& batch : pack(groups, 80)) all.push_back(batch.ids.size());
    return all;
  };
  EXPECT_THAT(sizes(5), ElementsAre(80, 15));
  EXPECT_THAT(sizes(15), ElementsAre(55, 55));
}

/// The tokens that each row of the micro-batches attends to, itself included, as ids.
std::vector<comm::TokenIds> contexts_of_targets(const std::vector<MicroBatch>& batches) {
  std::vector<comm::TokenIds> contexts;
  comm::TokenIds held;
  for (const MicroBatch& batch : batches) {
    if (!batch.prompt_to_hold.empty()) held = batch.prompt_to_hold;
    comm::TokenIds slots = held;
    slots.insert(slots.end(), batch.ids.begin(), batch.ids.end());
    for (const int32_t prediction : batch.predictions) {
      const int32_t row = batch.outputs[prediction];
      const policy::Segment& segment = *std::ranges::find_if(
          batch.segments, [&](const policy::Segment& each) { return row < each.tokens.end(); });
      comm::TokenIds& context = contexts.emplace_back(slots.begin() + segment.prefix.begin,
                                                      slots.begin() + segment.prefix.end());
      for (int32_t slot = segment.own.begin;
           slot <= segment.first_slot() + row - segment.tokens.begin; ++slot) {
        context.push_back(slots.at(slot));
      }
    }
    if (!batch.keeps_prompt) held.clear();
  }
  return contexts;
}

TEST(Pack, ComputesALongPromptOnceWithinTheMemoryOfItAndOneMicroBatch) {
  std::mt19937 random(1);
  const auto ids = [&](size_t longest) {
    comm::TokenIds all(1 + (random() % longest));
    std::ranges::generate(all, [&] { return static_cast<int32_t>(random() % 1000); });
    return all;
  };
  for (int round = 0; round < 200; ++round) {
    constexpr int64_t kLimit = 15;
    std::vector<comm::Group> groups;
    std::vector<comm::TokenIds> expected;
    size_t tokens = 0;
    for (int index = 0; index < 4; ++index) {
      groups.push_back(group({ids(8), ids(8), ids(2), ids(8)}, {1, 1, 1, 1}));
      groups.back().prompt.ids = ids(index % 2 == 0 ? 3 : 50);
      groups.back().prompt.ids.push_back(1);
      tokens += groups.back().prompt.ids.size();
      for (const comm::Completion& completion : groups.back().completions) {
        tokens += completion.ids.size() - 1;
        comm::TokenIds context = groups.back().prompt.ids;
        for (const int32_t id : completion.ids) {
          expected.push_back(context);
          context.push_back(id);
        }
      }
    }
    EXPECT_EQ(contexts_of_targets(pack(groups, 40)), expected);  // for which some prompts are short
    const std::vector<MicroBatch> batches = pack(groups, kLimit);
    EXPECT_EQ(contexts_of_targets(batches), expected);
    for (const MicroBatch& batch : batches) {
      // Only the last token of a held prompt is computed again.
      tokens -= batch.prompt_to_hold.size() + batch.ids.size() - (batch.keeps_prompt ? 1 : 0);
      EXPECT_LE(batch.segments.back().own.end(),
                std::max(kLimit, batch.segments.front().own.length + (kLimit / 2)));
    }
    EXPECT_EQ(tokens, 0);
  }
}

TEST(ShareOut, SplitsAGroupOnlyWhereASecondCopyOfItsPromptPaysOff) {
  const auto groups_by_rank = [](size_t prompt) {
    std::vector groups = {group(std::vector(4, comm::TokenIds(30)), {1, 1, 1, 1}),
                          group(std::vector(4, comm::TokenIds(5)), {1, 1, 1, 1})};
    groups[1].prompt.group = 1;
    for (comm::Group& each : groups) {
      each.prompt.ids.resize(prompt);
      for (int32_t member = 0; member < std::ssize(each.completions); ++member)
        each.completions[member].ids[0] = member;
    }
    const auto shares = split_batch(groups, {.ranks = 2}, 0).minibatches[0];
    return std::vector{shares[0].groups.size(), shares[1].groups.size()};
  };
  EXPECT_THAT(groups_by_rank(2), ElementsAre(1, 2));
  EXPECT_THAT(groups_by_rank(100), ElementsAre(1, 1));
}

TEST(ShareOut, ZeroAdvantagesAreSkippedButCounted) {
  const std::vector groups = {group({{5, 5}, {6, 6}}, {0, 0})};
  EXPECT_TRUE(split_batch(groups, {}, 0).minibatches[0][0].groups.empty());
  EXPECT_EQ(split_batch(groups, {}, 0).minibatches[0][0].token_weight, 0.25);
  EXPECT_EQ(split_batch(groups, {.grpo = {.beta = 1}}, 0).minibatches[0][0].passes, 1);
}

TEST(ShareOut, GivesEachCompletionToOneRankAndNoRankMuchMoreThanItsPart) {
  std::mt19937 random(1);
  for (int64_t ranks = 1; ranks < 40; ++ranks) {
    std::vector<comm::Group> groups;
    int64_t total = 0;
    for (int64_t index = 0; index < 16; ++index) {
      const std::vector ids = {comm::TokenIds(1 + (random() % 50)),
                               comm::TokenIds(1 + (random() % 50))};
      groups.push_back(group(ids, {1, -1}));
      groups.back().prompt.group = index;
      total += std::ssize(ids[0]) + std::ssize(ids[1]);
    }
    int64_t shared = 0;
    const Shares shares = split_batch(groups, {.ranks = ranks, .micro_batch_tokens = 60}, 0);
    for (const comm::Share& share : shares.minibatches[0]) {
      const auto pieces = pack(share.groups, 60);
      int64_t tokens = 0;
      for (const MicroBatch& piece : pieces) tokens += std::ssize(piece.predictions);
      EXPECT_LE(tokens - (total / ranks), 52);  // one completion
      EXPECT_LE(std::ssize(pieces), share.passes);
      shared += tokens;
    }
    EXPECT_EQ(shared, total);
  }
}

TEST(Pack, ANanInAMaskedSlotGoesNowhere) {
  std::vector groups = {group({{5, 6, 7}}, {1})};
  groups[0].completions[0].mask[1] = false;
  groups[0].completions[0].logprobs[1] = NAN;
  const MicroBatch batch = pack(groups, 100).at(0);
  EXPECT_THAT(batch.targets, ElementsAre(5, 7));
  EXPECT_THAT(batch.sampler_logprobs, ElementsAre(-1, -1));
  EXPECT_EQ(split_batch(groups, {}, 0).minibatches[0][0].token_weight, 0.5);
}

}  // namespace
}  // namespace cohort::learner
