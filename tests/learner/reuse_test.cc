#include <gtest/gtest.h>

#include "learner/cluster.h"
#include "rollout/sampler.h"

namespace cohort::learner {
namespace {

using policy::ActivationStore;
constexpr auto kPrecision = policy::Precision::kBf16Mixed;

class ReuseTest : public testing::Test {
 protected:
  struct Outcome {
    comm::Trained report;
    at::Tensor gradient;
  };

  /// Samples and trains once. The sampler's weights of the last block are scaled by `fault`.
  Outcome step(std::optional<int64_t> kept_tokens, double fault = 1, int64_t version = 0) {
    const policy::ModelFiles files = model.files();
    Cluster cluster(files, options, kPrecision);
    Learner& learner = *cluster.ranks[0];
    rollout::Sampler sampler({files.config(), make_ops(policy::Kernels::kTuned, kPrecision), {31}},
                             {.num_generations = 3, .max_completion_length = 6}, {}, /*seed=*/1);
    ActivationStore store(kept_tokens.value_or(0));
    if (kept_tokens) {
      sampler.keep_activations_in(store);
      learner.reuse_from(store);
    }
    UnitGatherer gatherer = learner.model().gather_in_order();
    for (size_t unit = 0; unit < 4; ++unit) {
      std::vector<at::Tensor> buffers = gatherer.next();
      for (at::Tensor& buffer : buffers) buffer = buffer.mul(unit == 3 ? fault : 1);
      sampler.load(version, unit, buffers);
    }

    std::vector<comm::Group> groups;
    const auto sample = [&](auto first, auto end) {
      sampler.add(comm::Sample{.version = version, .prompts = {first, end}});
      while (!sampler.idle()) std::ranges::move(sampler.run_pass().groups, back_inserter(groups));
      for (comm::Group& group : groups) group.advantages = {1, -2, 0.5};
    };
    auto next = prompts.begin();
    for (; groups.size() < groups_ahead; ++next) {
      sample(next, next + 1);
      learner.add_ahead(split_batch({groups.back()}, options, 0).minibatches[0][0].groups);
      passes_ahead += learner.train_ahead([] {});
    }
    sample(next, prompts.end());
    const comm::Trained report = cluster.train(split_batch(groups, options, 0).minibatches[0])[0];
    return {report, cluster.whole(&Buffer::grad)};
  }

  TinyModel model;
  Options options{.micro_batch_tokens = 20};
  std::vector<comm::Prompt> prompts = {{0, 0, {1, 2, 3}}, {1, 1, {4, 5}}};
  size_t groups_ahead = 0;
  size_t passes_ahead = 0;
};

TEST_F(ReuseTest, TheGradientIsTheSameHoweverMuchIsKept) {
  const Outcome afresh = step({});
  EXPECT_EQ(afresh.report.gap_tokens, 36);
  for (const int64_t kept : {0, 1, 4, 17, 1000}) {
    const auto [report, gradient] = step(kept);
    EXPECT_TRUE(gradient.equal(afresh.gradient)) << kept;
    EXPECT_EQ(report.gap_max, 0);
    EXPECT_LE(report.gap_tokens, 8);  // one completion, and the first tokens after its prompt
  }
}

TEST_F(ReuseTest, TheGradientIsTheSameHoweverManyGroupsComeAhead) {
  prompts.push_back({2, 2, {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12}});  // which is held
  prompts.push_back({3, 3, {7}});
  prompts.push_back({4, 4, {8}});
  options.grpo.beta = 0.1;
  for (const auto& [loss, tokens] : {std::pair("dapo", 8), {"grpo", 20}, {"luspo", 45}}) {
    options.grpo.loss_type = loss;
    options.micro_batch_tokens = tokens;
    groups_ahead = passes_ahead = 0;
    const Outcome at_once = step({});
    for (groups_ahead = 1; groups_ahead <= prompts.size(); ++groups_ahead) {
      const auto [report, gradient] = step(30);
      EXPECT_TRUE(gradient.equal(at_once.gradient)) << loss << groups_ahead;
      EXPECT_EQ(report.loss, at_once.report.loss);
      EXPECT_EQ(report.tokens, at_once.report.tokens);
      EXPECT_EQ(report.metrics, at_once.report.metrics);
    }
    EXPECT_GT(passes_ahead, 0);
  }
}

TEST_F(ReuseTest, AFaultInTheSamplerShowsAfterTrainingAhead) {
  groups_ahead = 2;
  for (int64_t version = 0; version < 3; ++version)
    EXPECT_GT(step(1000, 1.05, version).report.gap_max, 1e-3) << version;
  EXPECT_GT(passes_ahead, 0);
}

TEST_F(ReuseTest, AFaultInTheSamplerShowsInTheGapOfEveryStep) {
  for (int64_t version = 0; version < 6; ++version)
    EXPECT_GT(step(1000, 1.05, version).report.gap_max, 1e-3) << version;
}

TEST_F(ReuseTest, TheLearnerDoesTakeWhatTheSamplerKept) {
  EXPECT_FALSE(step(1000, 1.05).gradient.equal(step(0, 1.05).gradient));
}

// An episode's last ids may have no experts, where another's same ids have.
TEST(Reuse, ALearnerComputesEachOfTwoEqualRowsThatAreNotKept) {
  using enum policy::Reuse::Access;
  ActivationStore store(0);
  const comm::TokenIds ids = {1, 2};
  const std::vector<policy::Segment> segments = {{{0, 2}, {}, {0, 2}}, {{2, 2}, {}, {2, 2}}};
  const std::vector<policy::Sequence> sequences(2, {ids});
  EXPECT_EQ(policy::Reuse(store, segments, sequences, kReadAndKeep).missing(segments).size(), 1);
  EXPECT_EQ(policy::Reuse(store, segments, sequences, kRead).missing(segments).size(), 2);
}

}  // namespace
}  // namespace cohort::learner
