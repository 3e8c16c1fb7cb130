#include "rollout/memory.h"

#include <gtest/gtest.h>
#include <sys/resource.h>

#include "scratch_folder.h"

namespace cohort::rollout {
namespace {

TEST(FreeMemory, IsTheLeastThatAnyCgroupAboveThisProcessLeaves) {
  ScratchFolder root;
  root.write("proc/meminfo", "MemTotal: 90 kB\nMemAvailable: 80 kB\n");
  EXPECT_EQ(free_host_memory(root / ""), 80 * 1024);

  root.write("proc/self/cgroup", "0::/job/step\n");
  root.write("sys/fs/cgroup/job/step/memory.max", "max\n");
  root.write("sys/fs/cgroup/job/memory.max", "9000\n");
  root.write("sys/fs/cgroup/job/memory.stat", "file 5000\nanon 2000\n");
  EXPECT_EQ(free_host_memory(root / ""), 7000);

  // A container of version 1 sees its own group at the top, under the host's name for it.
  root.write("proc/self/cgroup", "5:cpu:/other\n4:memory:/docker/abc\n");
  root.write("sys/fs/cgroup/memory/memory.limit_in_bytes", "6000\n");
  root.write("sys/fs/cgroup/memory/memory.stat", "rss 1\ntotal_rss 500\n");
  EXPECT_EQ(free_host_memory(root / ""), 5500);
}

TEST(FreeMemory, StaysWithinAnRlimit) {
  ScratchFolder root;
  constexpr int64_t kLimit = int64_t{1} << 40;
  root.write("proc/self/status", "VmData: " + std::to_string((kLimit / 1024) - 3) + " kB\n");
  rlimit before{};
  getrlimit(RLIMIT_DATA, &before);
  const rlimit lower{kLimit, before.rlim_max};
  ASSERT_EQ(setrlimit(RLIMIT_DATA, &lower), 0);
  EXPECT_EQ(free_host_memory(root / ""), 3 * 1024);
  setrlimit(RLIMIT_DATA, &before);
}

}  // namespace
}  // namespace cohort::rollout
