#include "policy/checksum.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/zeros.h>
#include <gtest/gtest.h>

#include <random>
#include <set>

#include "policy/gpu.h"

namespace cohort::policy {
namespace {

uint64_t checksum_of(const at::Tensor& bytes) { return checksums_of({&bytes, 1}).at(0); }

TEST(GpuChecksum, OfZerosIsTheSumOfSplitMix64sFirstOutputs) {
  EXPECT_EQ(checksum_of(at::zeros({2}, at::device(gpu::open(0)).dtype(at::kLong))),
            0xE220A8397B1DCDAFU + 0x6E789E6AA1B965F4U);
}

TEST(GpuChecksum, IsTheCpusAtAnyAlignmentAndShowsEachFlipOrSwap) {
  std::mt19937 random(1);
  for (const int64_t size : {1, 7, 8, 9, 32'768, 600'003}) {
    const at::Tensor all =
        at::randint(256, {size + 3}, at::detail::createCPUGenerator(size), at::kByte);
    const at::Tensor bytes = all.slice(0, 3).clone();
    const std::vector on_gpu = {all.to(gpu::open(0)).slice(0, 3), bytes.to(gpu::open(0))};
    std::set<uint64_t> seen = {checksum_of(bytes)};
    EXPECT_EQ(checksums_of(on_gpu), std::vector(2, *seen.begin()));

    for (const int64_t place :
         std::set<int64_t>{0, static_cast<int64_t>(random() % size), size - 1}) {
      bytes[place].bitwise_xor_(1 << (random() % 8));
      EXPECT_TRUE(seen.insert(checksum_of(bytes)).second) << place << " of " << size;
    }
    EXPECT_EQ(seen.insert(checksum_of(bytes.roll(8))).second, size > 1 && size != 8) << size;
  }
}

}  // namespace
}  // namespace cohort::policy
