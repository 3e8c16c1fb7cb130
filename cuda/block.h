#pragma once

#include <algorithm>
#include <array>

#include "policy/ops/gpu/kernels.h"

/// How the threads of a block work together. Only nvcc and tests/cuda/block_test.cc compile this.
namespace cohort::policy::gpu {

constexpr int kWarp = 32;
constexpr int kMostThreads = 512;  // so that each may have 128 registers, and none spills

/// Returns the value of the lane whose number differs by `distance`.
template <typename Number>
__device__ Number exchange(Number value, int distance) {
  return __shfl_xor_sync(0xFFFFFFFF, value, distance);
}

__device__ inline UpdateSums<float> exchange(const UpdateSums<float>& sums, int distance) {
  return {exchange(sums.attempted, distance), exchange(sums.lost, distance),
          exchange(sums.moved, distance), exchange(sums.visible, distance)};
}

/// The Team that the kernels of policy/ops/gpu/kernels.h run on: a thread block of whole warps.
struct Block {
  template <typename Body>
  __device__ void each(int64_t size, const Body& body) const {
#pragma unroll 4
    for (int64_t i = threadIdx.x; i < size; i += blockDim.x) body(i);
    __syncthreads();
  }

  template <typename Term>
  [[nodiscard]] __device__ auto sum(int64_t size, const Term& term) const {
    using Value = decltype(term(size));
    return reduce(size, term, Value{}, [](Value a, Value b) { return a + b; });
  }

  template <typename Term>
  [[nodiscard]] __device__ float max(int64_t size, const Term& term) const {
    return reduce(size, term, -INFINITY, [](float a, float b) { return fmaxf(a, b); });
  }

  template <typename Term>
  [[nodiscard]] __device__ const Amount* histogram(int64_t size, const Term& term) const {
    __shared__ std::array<Amount, kBins> bins;
    each(kBins, [](int64_t bin) { bins[bin] = 0; });
    each(size, [&](int64_t i) {
      if (const Tally tally = term(i); tally.amount > 0) atomicAdd(&bins[tally.bin], tally.amount);
    });
    return bins.data();
  }

  /// Reduces term(i) within each thread, then each warp, then across the warps in shared memory.
  /// Every thread gets the same bits, so that all take the same branches afterwards.
  template <typename Term, typename Value, typename Join>
  __device__ static Value reduce(int64_t size, const Term& term, Value neutral, const Join& join) {
    __shared__ std::array<Value, kMostThreads / kWarp> by_warp;
    const auto over_warp = [&](Value value) {
      for (int distance = kWarp / 2; distance > 0; distance /= 2)
        value = join(value, exchange(value, distance));
      return value;
    };
    Value own = neutral;
#pragma unroll 4
    for (int64_t i = threadIdx.x; i < size; i += blockDim.x) own = join(own, term(i));
    own = over_warp(own);
    const unsigned lane = threadIdx.x % kWarp;
    if (lane == 0) by_warp[threadIdx.x / kWarp] = own;
    __syncthreads();
    const Value all = over_warp(lane < blockDim.x / kWarp ? by_warp[lane] : neutral);
    __syncthreads();  // before the next reduction writes
    return all;
  }
};

/// The threads of the block that computes a row of `width` elements: about one for each Pack.
inline int count_threads(int64_t width) {
  return kWarp *
         static_cast<int>(std::clamp<int64_t>(width / kPack / kWarp, 1, kMostThreads / kWarp));
}

}  // namespace cohort::policy::gpu
