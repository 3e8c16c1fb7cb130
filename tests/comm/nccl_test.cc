// What one GPU can show of NCCL. scripts/gpu-check trains on several where it finds them.
#include "comm/nccl.h"

#include <ATen/ops/arange.h>
#include <gmock/gmock.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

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

// LibTorch reads the time for connecting only once, so on a GPU this needs a process of its own.
using GpuNcclFault = GpuNccl;
TEST_F(GpuNcclFault, AMemberThatNeverComesIsAnErrorAndTheProcessLivesOn) {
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

}  // namespace
}  // namespace cohort::comm
