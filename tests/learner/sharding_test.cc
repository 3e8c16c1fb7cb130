#include <gtest/gtest.h>

#include "base/checksum.h"
#include "learner/cluster.h"
#include "learner/state_files.h"
#include "peak_memory.h"
#include "policy/dither_oracle.h"
#include "run/coordinator/update.h"

namespace cohort::learner {
namespace {

using enum Sharding;
using policy::Precision;

Options mesh(int64_t replicas, int64_t shards, Sharding sharding = kHybridShard) {
  Options options{
      .ranks = replicas * shards, .sharding = sharding, .micro_batch_tokens = kGroupTokens};
  if (sharding == kHybridShard) options.shard_size = shards;
  return options;
}

/// Each strategy of sharding, on so many ranks.
std::vector<Options> meshes_of(int64_t size) {
  return {mesh(1, size), mesh(1, size, kFullShard), mesh(1, size, kShardGradOp), mesh(size, 1),
          mesh(size, 1, kNoShard)};
}

/// The first rank gets `first` micro-batches, the last the rest of the six, and the others none.
std::vector<comm::Share> lopsided(const Options& options, int64_t first) {
  const std::vector<comm::Group> groups = random_groups();
  std::vector<comm::Share> shares(options.ranks, {{}, std::max(first, 6 - first), 1.0 / 48});
  shares.front().groups.assign(groups.begin(), groups.begin() + first);
  shares.back().groups.assign(groups.begin() + first, groups.end());
  return shares;
}

double relative_error(const at::Tensor& actual, const at::Tensor& expected) {
  return actual.sub(expected).abs().max().div(expected.abs().max()).item<double>();
}

std::optional<comm::Update> decide(const std::vector<comm::Trained>& reports,
                                   const Options& options) {
  run::Step step;
  return run::decide_update(reports, {{.learner = options}}, step);
}

class ShardingTest : public testing::Test {
 protected:
  TinyModel model;
};

class MeshTest : public ShardingTest, public testing::WithParamInterface<Options> {};

INSTANTIATE_TEST_SUITE_P(Hybrid, MeshTest, testing::Values(mesh(2, 2)));
INSTANTIATE_TEST_SUITE_P(TwoRanks, MeshTest, testing::ValuesIn(meshes_of(2)));
INSTANTIATE_TEST_SUITE_P(LongFourRanks, MeshTest, testing::ValuesIn(meshes_of(4)));

TEST_P(MeshTest, AnySharesGiveOneRanksGradientAndReplicasStayBitEqual) {
  for (const int64_t lora_rank : {0, 3}) {
    Options options = GetParam();
    options.grpo.beta = 0.1;
    options.activation_checkpointing = lora_rank > 0;
    options.optimizer.eps = 1;  // so that an update does not magnify rounding
    Cluster one(model.files(lora_rank), {options.grpo, options.optimizer});
    Cluster many(model.files(lora_rank), options);
    int64_t number = 0;
    for (const auto& shares : {split_batch(random_groups(), options, 0).minibatches[0],
                               lopsided(options, 5), lopsided(options, 6), lopsided(options, 0)}) {
      one.train();
      const auto update = decide(many.train(shares), options).value_or(comm::Update());
      const at::Tensor expected = one.whole(&Buffer::grad);
      EXPECT_LT(relative_error(many.whole(&Buffer::grad), expected), 1e-5);
      EXPECT_NEAR(update.grad_norm / expected.to(at::kDouble).norm().item<double>(), 1, 1e-5);
      one.update(++number, 0.05);
      many.update(number, 0.05);
      for (int64_t replica = 1; replica < options.ranks / options.shards(); ++replica) {
        EXPECT_TRUE(many.whole(&Buffer::master, replica).equal(many.whole(&Buffer::master)));
      }
    }
  }
}

TEST_P(MeshTest, APromptHeldOverSeveralPassesGivesTheGradientOfOnePass) {
  Options options = GetParam();
  options.grpo.beta = 0.1;
  options.micro_batch_tokens = 1;
  options.activation_checkpointing = options.sharding == kFullShard;
  Cluster one(model.files(), {options.grpo});
  Cluster many(model.files(), options);
  one.train();
  std::vector<comm::Share> shares = lopsided(options, 5);
  for (comm::Share& share : shares) share.passes = 10;
  many.train(shares);
  EXPECT_LT(relative_error(many.whole(&Buffer::grad), one.whole(&Buffer::grad)), 1e-5);
}

TEST_F(ShardingTest, MoreCompletionsOfALongPromptTakeNoMoreMemory) {
  Cluster cluster(model.files(), {.micro_batch_tokens = 100});
  const auto peak = [&](size_t completions, int64_t passes) {
    const comm::Completion completion{
        comm::TokenIds(50, 2), std::vector<float>(50, -3), {}, std::vector(50, true)};
    comm::Group group{{.ids = comm::TokenIds(150, 1)},
                      std::vector(completions, completion),
                      std::vector(completions, 1.0)};
    for (size_t i = 0; i < completions; ++i) group.completions[i].ids[0] = static_cast<int32_t>(i);
    return peak_memory([&] { cluster.train_rank(0, {{group}, passes, 1}); });
  };
  const auto one_pass = static_cast<double>(peak(1, 1));
  EXPECT_LT(peak(12, 12), 1.25 * one_pass);  // for the held keys' gradients and copies
}

TEST_P(MeshTest, ValuesStartAsStoredAndDependOnlyOnEachMasterAndItsPlace) {
  for (const int64_t lora_rank : {0, 3}) {
    const policy::ModelFiles files = model.files(lora_rank);
    Cluster cluster(files, GetParam(), Precision::kBf16Mixed);
    if (lora_rank == 0) {
      EXPECT_TRUE(cluster.whole(&Buffer::value).equal(cluster.whole(&Buffer::master)));
    }
    for (int64_t number = 1; number <= 2; ++number) {
      cluster.train();
      cluster.update(number, 1e-3);
    }
    for (const auto& rank : cluster.ranks) {
      for (const auto& [buffer, exp_avg, exp_avg_sq] : rank->optimizer().states()) {
        if (buffer.layout.kind == policy::ParameterKind::kVector) continue;
        for (const Piece& piece : buffer.pieces()) {
          const uint32_t place = hash_of(piece.parameter->name) + piece.first;
          EXPECT_TRUE(
              piece.of(buffer.value)
                  .equal(policy::dither_in_fp64(piece.of(buffer.master), at::kBFloat16, place)));
        }
      }
    }
  }
}

TEST_P(MeshTest, ARankThatFailsLeavesNoOtherWaiting) {
  Cluster cluster(model.files(), GetParam());
  std::vector<comm::Share> shares = split_batch(random_groups(), GetParam(), 0).minibatches[0];
  shares.back().groups.front().prompt.ids[0] = 1000;  // which has no embedding
  std::vector<int> failed(shares.size());
  cluster.on_each([&](int rank) {
    try {
      cluster.train_rank(rank, shares[rank]);
    } catch (const c10::Error&) {
      failed[rank] = 1;
    }
  });
  EXPECT_EQ(std::ranges::find(failed, 1), failed.end() - 1);
  EXPECT_TRUE(decide(cluster.train(), GetParam()));  // their collective calls are still in step
}

TEST_P(MeshTest, AnOverflowOnOneRankSkipsTheUpdateOnAll) {
  Cluster cluster(model.files(), GetParam(), Precision::kFp16Mixed);
  std::vector<comm::Share> shares = split_batch(random_groups(), GetParam(), 0).minibatches[0];
  EXPECT_TRUE(decide(cluster.train(shares), GetParam()));
  shares.back().groups.back().advantages.back() = 1e9;
  EXPECT_FALSE(decide(cluster.train(shares), GetParam()));
}

TEST_F(ShardingTest, OnlyShardGradOpKeepsParametersUntilBackward) {
  for (const auto& [sharding, gathers] : {std::pair{kShardGradOp, 4}, {kFullShard, 4 + 2}}) {
    Options options = mesh(1, 2, sharding);
    options.micro_batch_tokens = 1000;
    Cluster cluster(model.files(), options);
    cluster.train();
    EXPECT_EQ(cluster.meshes[0].shards.traffic().gathers, 2 * gathers);  // matrices and vectors
  }
}

TEST_F(ShardingTest, ReducingInBf16RoundsTheSumButNotTheShard) {
  Options options = mesh(2, 2);
  options.reduce_dtype = ReduceDtype::kBf16;
  Cluster one(model.files(), {});
  Cluster many(model.files(), options);
  one.train();
  many.train();
  EXPECT_EQ(many.whole(&Buffer::grad).scalar_type(), at::kFloat);
  EXPECT_GT(relative_error(many.whole(&Buffer::grad), one.whole(&Buffer::grad)), 1e-4);
  EXPECT_LT(relative_error(many.whole(&Buffer::grad), one.whole(&Buffer::grad)), 0x1p-6);
}

TEST_F(ShardingTest, ActivationCheckpointingSavesMemoryAndChangesNoBit) {
  Cluster plain(model.files(), {}, Precision::kBf16Mixed);
  Cluster recomputing(model.files(), {.activation_checkpointing = true}, Precision::kBf16Mixed);
  const comm::Share batch = split_batch(random_groups(), {}, 0).minibatches[0].front();
  const auto peak = [&](Cluster& cluster) {
    return peak_memory([&] { cluster.train_rank(0, batch); });
  };
  EXPECT_LT(peak(recomputing), peak(plain));
  EXPECT_TRUE(plain.whole(&Buffer::grad).equal(recomputing.whole(&Buffer::grad)));
}

TEST_F(ShardingTest, ABf16ModelHasFp32StateInEveryMixedModeAndASmallUpdateSurvives) {
  for (const Precision precision :
       {Precision::kBf16Mixed, Precision::kFp16Mixed, Precision::kFp8Mixed}) {
    Cluster cluster(model.files(), mesh(1, 2), precision);
    for (const auto& [buffer, exp_avg, exp_avg_sq] : cluster.ranks[1]->optimizer().states()) {
      for (const at::Tensor& tensor : {buffer.master, buffer.grad, exp_avg, exp_avg_sq}) {
        EXPECT_EQ(tensor.scalar_type(), at::kFloat);
        EXPECT_EQ(tensor.numel(), (buffer.layout.size + 1) / 2);
      }
    }
    const at::Tensor before = cluster.whole(&Buffer::master);
    cluster.train();
    cluster.update(1, 5e-6);
    EXPECT_NEAR(cluster.whole(&Buffer::master).sub(before).abs().median().item<double>(), 5e-6,
                1e-7);
  }
}

TEST_F(ShardingTest, PureBf16LosesThatUpdate) {
  Cluster cluster(model.files(), mesh(1, 2), Precision::kBf16Pure);
  const at::Tensor before = cluster.whole(&Buffer::master);
  cluster.train();
  EXPECT_GT(cluster.whole(&Buffer::grad).abs().median().item<double>(), 0);
  cluster.update(1, 5e-6);
  EXPECT_EQ(before.scalar_type(), at::kBFloat16);
  EXPECT_EQ(cluster.whole(&Buffer::master).sub(before).abs().median().item<double>(), 0);
}

TEST_F(ShardingTest, ABf16BaseAndItsFp32FactorsAreGatheredInBf16AndStayExact) {
  const policy::ModelFiles files = model.files(3);
  Cluster cluster(files, mesh(1, 2), Precision::kBf16Mixed);
  const at::Tensor masters = cluster.whole(&Buffer::master);
  ASSERT_FALSE(masters.equal(masters.to(at::kBFloat16).to(at::kFloat)));
  cluster.on_each([&](int rank) {
    UnitGatherer gathers = cluster.ranks[rank]->model().gather_in_order();
    for (int unit = 0; unit < 4; ++unit) {
      for (const at::Tensor& whole : gathers.next()) EXPECT_EQ(whole.scalar_type(), at::kBFloat16);
    }
  });
  EXPECT_TRUE(cluster.whole(&Buffer::master).equal(masters));

  cluster.train();
  for (int64_t number = 1; number <= 100; ++number) cluster.update(number, 1e-3);
  cluster.train();
  EXPECT_FALSE(cluster.whole(&Buffer::master).equal(masters));
  const std::vector<Unit> reference =
      Reference(cluster.ranks[1]->model().units(), /*follows=*/false).units();
  for (size_t unit = 0; unit < reference.size(); ++unit) {
    for (size_t i = 0; i < reference[unit].size(); ++i) {
      const Buffer& buffer = cluster.ranks[1]->model().units()[unit][i];
      EXPECT_EQ(reference[unit][i].value.is_same(buffer.value), !buffer.trains());
      if (buffer.trains()) continue;
      for (const Piece& piece : buffer.pieces()) {
        const at::Tensor stored = at::randn({piece.size}).to(at::kBFloat16);
        files.read(*piece.parameter, piece.first, stored);
        EXPECT_TRUE(piece.of(buffer.value).equal(stored));
      }
    }
  }
}

TEST_F(ShardingTest, SavedShardsLoadExactlyOnAnotherMesh) {
  const ScratchFolder folder;
  Cluster two(model.files(), mesh(1, 2), Precision::kBf16Mixed);
  Cluster three(model.files(), mesh(1, 3), Precision::kBf16Mixed);
  two.train();
  two.update(1, 1e-2);
  two.on_each(
      [&](int rank) { save_shard(folder / "", rank, two.ranks[rank]->optimizer().states()); });
  three.on_each(
      [&](int rank) { StateFiles(folder / "").restore(three.ranks[rank]->optimizer().states()); });
  EXPECT_TRUE(three.whole(&Buffer::value).equal(two.whole(&Buffer::value)));
  EXPECT_TRUE(three.whole(&Buffer::master).equal(two.whole(&Buffer::master)));
}

}  // namespace
}  // namespace cohort::learner
