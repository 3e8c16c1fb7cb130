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

TEST(Pack, CutsAGroupOnlyWhereItsPromptIsCheapToRepeat) {
  const auto sizes = [](size_t prompt) {
    std::vector groups(2, group(std::vector(4, comm::TokenIds(11)), {1, 1, 1, 1}));
    for (comm::Group& each : groups) each.prompt.ids.resize(prompt);
    std::vector<size_t> all;
    for (const MicroBatch& batch : pack(groups, 80)) all.push_back(batch.ids.size());
    return all;
  };
  EXPECT_THAT(sizes(5), ElementsAre(80, 15));
  EXPECT_THAT(sizes(15), ElementsAre(55, 55));
}

TEST(ShareOut, ZeroAdvantagesAreSkippedButCounted) {
  const std::vector groups = {group({{5, 5}, {6, 6}}, {0, 0})};
  EXPECT_TRUE(split_batch(groups, {}, 0).minibatches[0][0].groups.empty());
  EXPECT_EQ(split_batch(groups, {}, 0).minibatches[0][0].token_weight, 0.25);
  EXPECT_EQ(split_batch(groups, {.grpo = {.beta = 1}}, 0).minibatches[0][0].passes, 1);
}

TEST(ShareOut, GivesEachCompletionToOneRankAndEachRankAboutEqualWork) {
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
      for (const MicroBatch& piece : pieces) tokens += std::ssize(piece.targets);
      EXPECT_LE(std::abs(tokens - (total / ranks)), 52);  // one completion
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
