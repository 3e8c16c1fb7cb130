#include "learner/packing.h"

#include <gmock/gmock.h>

#include <cmath>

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
  const auto batches = pack(std::vector{group({{5, 6, 0}, {0}, {7, 8}}, {1, 2, 3})}, 100, true);
  ASSERT_EQ(batches.size(), 1);
  EXPECT_THAT(batches[0].ids, ElementsAre(1, 2, 5, 6, 7));
  EXPECT_THAT(batches[0].targets, ElementsAre(5, 6, 0, 0, 7, 8));
  EXPECT_THAT(batches[0].outputs, ElementsAre(1, 2, 3, 1, 1, 4));
  EXPECT_THAT(batches[0].advantages, ElementsAre(1, 1, 1, 2, 3, 3));
}

TEST(Pack, TheTokenMeanIsTheSameHoweverTheBatchIsCut) {
  const std::vector groups = {group({{5}, {5, 5, 5}}, {4, 1})};
  for (const int64_t limit : {1, 2, 3, 4, 100}) {
    const auto batches = pack(groups, limit, true);
    EXPECT_EQ(batches.size(), limit < 4 ? 2 : 1);
    double sum = 0;
    for (const MicroBatch& batch : batches) {
      for (const double term : batch.advantages) sum += term;
    }
    EXPECT_EQ(sum / static_cast<double>(loss_tokens(groups)), 1.75);
  }
}

TEST(Pack, ZeroAdvantagesAreSkippedButCounted) {
  const std::vector groups = {group({{5, 5}, {6}}, {0, 0})};
  EXPECT_TRUE(pack(groups, 100, true).empty());
  EXPECT_EQ(pack(groups, 100, false).size(), 1);
  EXPECT_EQ(loss_tokens(groups), 3);
}

TEST(Pack, ANanInAMaskedSlotGoesNowhere) {
  std::vector groups = {group({{5, 6, 7}}, {1})};
  groups[0].completions[0].mask[1] = false;
  groups[0].completions[0].logprobs[1] = NAN;
  const MicroBatch batch = pack(groups, 100, true).at(0);
  EXPECT_THAT(batch.targets, ElementsAre(5, 7));
  EXPECT_THAT(batch.sampler_logprobs, ElementsAre(-1, -1));
  EXPECT_EQ(loss_tokens(groups), 2);
}

}  // namespace
}  // namespace cohort::learner
