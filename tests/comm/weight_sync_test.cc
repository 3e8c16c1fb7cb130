#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/randn.h>
#include <gmock/gmock.h>

#include <future>
#include <list>

#include "comm/buckets.h"
#include "comm/store.h"
#include "comm/weight_mirror.h"
#include "comm/weight_source.h"
#include "scratch_folder.h"

namespace cohort::comm {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr int64_t kShards = 2;
constexpr int64_t kMatrix = kZmqBucketBytes + 3;  // bf16 values, so three buckets
constexpr int64_t kTrainedBytes = kShards * ((2 * kMatrix) + (int64_t{4} * 7));
constexpr int64_t kFrozenBytes = kShards * 2 * 1000;

/// Two shards of a model whose first unit has two buffers that train, and whose second is frozen.
class WeightSync : public testing::Test {
 protected:
  WeightSync() {
    machine_info.store = store.address();
    const auto generator = at::detail::createCPUGenerator(1);
    for (int shard = 0; shard < kShards; ++shard) {
      values.push_back({{0, true, at::randn({kMatrix}, generator).to(at::kBFloat16)},
                        {0, true, at::randn({7}, generator)},
                        {1, false, at::randn({1000}, generator).to(at::kHalf)}});
      sources.emplace_back(machine_info, std::to_string(shard), values.back());
    }
  }

  /// Changes every `stride`th value that trains, and publishes.
  WeightManifest publish(int64_t stride, bool with_snapshot = true) {
    WeightManifest manifest{++version};
    for (const auto& shard : values) {
      for (const int buffer : {0, 1}) shard[buffer].shard.slice(0, 0, {}, stride).mul_(-1.01);
    }
    for (WeightSource& source : sources) {
      const ShardManifest shard_manifest = source.publish({version, with_snapshot});
      manifest.buffers = shard_manifest.buffers;
      manifest.shards.push_back(shard_manifest.shard);
    }
    return manifest;
  }

  [[nodiscard]] at::Tensor whole(size_t buffer) const {
    return at::cat({values[0][buffer].shard, values[1][buffer].shard});
  }

  /// Returns the report, having checked the weights.
  Synced sync(WeightMirror& mirror, const Sync& request) const {
    const auto [units, report] = mirror.sync(request, [] {});
    EXPECT_TRUE(units.at(0).at(0).equal(whole(0)));
    EXPECT_TRUE(units.at(0).at(1).equal(whole(1)));
    EXPECT_TRUE(!units.at(1).at(0).defined() || units[1][0].equal(whole(2)));
    return report;
  }

  /// A group of the shards and two workers, of which those in `mirrors` come.
  std::vector<Synced> broadcast(int64_t group, const std::vector<WeightMirror*>& mirrors) {
    const WeightManifest manifest = publish(1, /*with_snapshot=*/false);
    std::vector<std::future<Synced>> members;
    BroadcastRank broadcast_rank{group, 0, kShards + 2};
    for (WeightSource& source : sources) {
      members.push_back(std::async([&, broadcast_rank] {
        int parts = 0;
        Synced report = source.broadcast(broadcast_rank, manifest, [&] { ++parts; });
        EXPECT_TRUE(parts == 2 || report.broadcast_error) << "it took part for another's shard";
        return report;
      }));
      ++broadcast_rank.rank;
    }
    for (WeightMirror* mirror : mirrors) {
      members.push_back(std::async(
          [&, mirror, broadcast_rank] { return sync(*mirror, {manifest, broadcast_rank}); }));
      ++broadcast_rank.rank;
    }
    std::vector<Synced> reports(members.size());
    std::ranges::transform(members, reports.begin(), [](auto& member) { return member.get(); });
    return reports;
  }

  ScratchFolder folder;
  MachineInfo machine_info{.folder = folder / "",
                           .listen_host = kLoopback,
                           .first_host = kLoopback,
                           .key = CurveKey::generate().secret(),
                           .heartbeat_timeout_s = 2};
  StoreServer store{machine_info};
  std::vector<std::vector<WeightSource::Value>> values;
  std::list<WeightSource> sources;
  int64_t version = -1;
};

TEST_F(WeightSync, TheStreamSendsTheSmallerOfWholeAndDeltaAndFrozenBuffersOnce) {
  for (const int64_t machine : {0, -1}) {  // the local socket, and CURVE
    machine_info.machine = machine;
    WeightMirror mirror(machine_info);
    EXPECT_EQ(sync(mirror, {publish(1)}).bytes, kTrainedBytes + kFrozenBytes);
    EXPECT_LT(sync(mirror, {publish(100)}).bytes, kTrainedBytes / 40);
    EXPECT_EQ(sync(mirror, {publish(1)}).bytes, kTrainedBytes);
    publish(100);  // a delta does not fit a worker that has missed a version
    EXPECT_EQ(sync(mirror, {publish(100)}).bytes, kTrainedBytes);
  }
}

TEST_F(WeightSync, TheRankMayTrainOnWhileThePublishedVersionIsFetched) {
  const WeightManifest manifest = publish(1);
  const at::Tensor published = whole(0);
  values[0][0].shard.zero_();
  EXPECT_TRUE(WeightMirror(machine_info).sync({manifest}, [] {}).units[0][0].equal(published));
}

TEST_F(WeightSync, AWorkersFetchMakesTheSnapshotFromWhichTheNextDeltaStarts) {
  WeightMirror mirror(machine_info);
  sync(mirror, {publish(1, /*with_snapshot=*/false)});
  EXPECT_LT(sync(mirror, {publish(100)}).bytes, kTrainedBytes / 40);
  EXPECT_EQ(sync(mirror, {publish(100, /*with_snapshot=*/false)}).bytes, kTrainedBytes);
}

TEST_F(WeightSync, AWithdrawnOrDamagedVersionIsNeverReturned) {
  WeightMirror mirror(machine_info);
  const WeightManifest withdrawn = publish(1);
  WeightManifest manifest = publish(1);
  EXPECT_THAT([&] { sync(mirror, {withdrawn}); },
              ThrowsMessage<std::runtime_error>(HasSubstr("of version 0 is not published")));
  manifest.shards[1].checksums[0] ^= 1;
  EXPECT_THAT([&] { sync(mirror, {manifest}); },
              ThrowsMessage<std::runtime_error>(HasSubstr("from rank-1 (A checksum failed")));
  sync(mirror, {publish(100)});
}

TEST_F(WeightSync, ABroadcastThatAMemberMissesEndsOverTheStreamAndANewGroupForms) {
  WeightMirror first(machine_info);
  WeightMirror second(machine_info);
  for (const Synced& report : broadcast(1, {&first, &second})) EXPECT_FALSE(report.broadcast_error);
  EXPECT_EQ(broadcast(1, {&first, &second}).back().bytes, kTrainedBytes);
  EXPECT_TRUE(broadcast(1, {&first}).back().broadcast_error);
  EXPECT_FALSE(first.group());
  for (const Synced& report : broadcast(2, {&first, &second})) EXPECT_FALSE(report.broadcast_error);
  EXPECT_EQ(second.group(), 2);
}

}  // namespace
}  // namespace cohort::comm
