// What one GPU can show of NCCL. Each test needs a process of its own there. scripts/gpu-check
// trains on several where it finds them.
#include "comm/nccl.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/full.h>
#include <gmock/gmock.h>

#include <csignal>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "base/child.h"
#include "base/environment.h"
#include "comm/broadcast.h"
#include "comm/store.h"
#include "policy/gpu.h"
#include "scratch_folder.h"

namespace cohort::comm {
namespace {

class GpuNccl : public testing::Test {
 protected:
  GpuNccl() { machine_info.store = store.address(); }

  at::Device device = policy::gpu::open(0);
  ScratchFolder folder;
  MachineInfo machine_info{.folder = folder / "", .heartbeat_timeout_s = 0.5};
  StoreServer store{machine_info};
};

/// Two processes on one GPU. NCCL takes them for two machines, since their NCCL_HOSTIDs differ.
/// The test's own process is rank 0, and starts the same test again as rank 1.
class GpuNcclPair : public GpuNccl {
 protected:
  GpuNcclPair() {
    machine_info.heartbeat_timeout_s = 5;
    if (rank == 1) {
      machine_info.store.path = peers_store;
      return;
    }
    const testing::TestInfo& test = *testing::UnitTest::GetInstance()->current_test_info();
    peer.emplace(std::vector{Child::own_program(),
                             c10::str("--gtest_filter=", test.test_suite_name(), ".", test.name())},
                 std::map<std::string, std::string>{{"COHORT_TEST_STORE", machine_info.store.path},
                                                    {"NCCL_HOSTID", "peer"}});
  }

  [[nodiscard]] ProcessGroup meet() const {
    return {machine_info, "mesh", rank, 2, {Seconds(60), device}};
  }

  /// Broadcasts once. Then rank 1 is killed, and rank 0's next broadcast must fail.
  void lose_the_peer(Broadcaster& broadcaster) {
    constexpr int64_t kBytes = 32 << 20;  // more than NCCL or a socket would buffer
    at::Tensor part = at::full({kBytes}, 7 - rank, at::device(device).dtype(at::kByte));
    const WeightManifest manifest{0, {{.shard_bytes = kBytes}}, {{}}};
    const auto broadcast = [&] {
      return broadcaster.run({1, rank, 2}, manifest, [&](size_t, size_t) { return part; });
    };
    ASSERT_EQ(broadcast(), std::nullopt);
    ASSERT_EQ(part.min().item<int64_t>(), 7);
    ASSERT_FALSE(HasFailure());
    if (rank == 1) {
      std::filesystem::remove_all(folder / "");
      std::ignore = std::raise(SIGKILL);
    }
    ASSERT_THAT(peer ? peer->ending(std::chrono::seconds(60)).value_or("") : "",
                testing::HasSubstr("signal 9"));
    EXPECT_TRUE(broadcast());
    EXPECT_EQ(part.max().item<int64_t>(), 7) << "the GPU still works";
  }

  std::string peers_store = environment_variable("COHORT_TEST_STORE");
  int rank = peers_store.empty() ? 0 : 1;
  std::optional<Child> peer;
};

TEST_F(GpuNccl, AMemberThatNeverComesIsAnErrorAndTheProcessLivesOn) {
  at::Tensor part = at::arange(8, at::device(device).dtype(at::kByte));
  const WeightManifest manifest{0, {{.shard_bytes = 8}}, {{}}};
  Broadcaster broadcaster(machine_info, device);
  const auto began = Clock::now();
  EXPECT_TRUE(broadcaster.run({1, 0, 2}, manifest, [&](size_t, size_t) { return part; }));
  EXPECT_GT(Clock::now() - began, Seconds(1)) << "it failed for another reason";
  EXPECT_FALSE(broadcaster.group());
  EXPECT_EQ(part.sum().item<int64_t>(), 28);
}

TEST_F(GpuNccl, AGroupOfOneRunsEachCollectiveAfterTheWorkBeforeIt) {
  constexpr std::chrono::seconds kTimeout(60);
  for (const bool may_fail : {false, true}) {
    const std::string name = may_fail ? "weights" : "mesh";
    const auto backend = make_nccl(connect_to_store(machine_info, name, kTimeout), 0, 1,
                                   {name, device, kTimeout, true, may_fail});
    at::Tensor values = at::arange(1000, at::device(device).dtype(at::kFloat)).mul(2);
    at::Tensor gathered = values.mul(0);
    backend->_allgather_base(gathered, values)->wait();
    std::vector part = {values.mul(0)};
    backend->_reduce_scatter_base(part[0], gathered)->wait();
    backend->allreduce(part)->wait();
    backend->broadcast(part)->wait();
    EXPECT_TRUE(part[0].cpu().equal(at::arange(1000, at::kFloat).mul(2)));
    backend->abort();
  }
}

TEST_F(GpuNcclPair, RunsEachCollectiveAndSurvivesAKilledPeer) {
  const ProcessGroup group = meet();
  const at::Tensor all = at::arange(2000, at::kFloat);
  const at::Tensor own = all.chunk(2)[rank];
  EXPECT_TRUE(group.all_gather(own.to(device))().cpu().equal(all));
  const at::Tensor scaled = all.mul(rank + 1).to(device);
  EXPECT_TRUE(group.reduce_scatter(scaled, at::kFloat)().cpu().equal(own.mul(3)));
  EXPECT_TRUE(group.all_reduce(scaled, at::kFloat)().cpu().equal(all.mul(3)));

  Broadcaster broadcaster(machine_info, device);
  lose_the_peer(broadcaster);
  EXPECT_FALSE(broadcaster.is_stuck());
}

using StandInNcclPair = GpuNcclPair;
TEST_F(StandInNcclPair, AnAbortThatHangsIsAbandoned) {
  std::ignore = meet();
  machine_info.heartbeat_timeout_s = 1;
  Broadcaster broadcaster(machine_info, device);
  setenv("STAND_IN_ABORT_S", "3600", 1);  // NOLINT(concurrency-mt-unsafe)
  lose_the_peer(broadcaster);
  unsetenv("STAND_IN_ABORT_S");  // NOLINT(concurrency-mt-unsafe)
  EXPECT_TRUE(broadcaster.is_stuck());
  EXPECT_THAT(broadcaster.run({2, 0, 2}, {}, {}).value_or(""),
              testing::HasSubstr("not be aborted"));
}

}  // namespace
}  // namespace cohort::comm
