#pragma once

#include <array>
#include <atomic>
#include <barrier>
#include <cstring>
#include <deque>
#include <functional>
#include <thread>
#include <vector>

/// What cuda/block.h needs of CUDA, with a host thread for each lane of one block.
namespace cohort::lanes {

constexpr unsigned kLanes = 32;

struct Warp {
  std::barrier<> barrier{kLanes};
  std::array<uint64_t, kLanes> values{};
};

struct Running {
  std::barrier<> barrier;
  std::deque<Warp> warps;
};
inline Running* running = nullptr;

struct Index {
  unsigned x;
};

}  // namespace cohort::lanes

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming)
#define __device__
#define __shared__ static
inline thread_local cohort::lanes::Index threadIdx;
inline cohort::lanes::Index blockDim;

inline void __syncthreads() { cohort::lanes::running->barrier.arrive_and_wait(); }

template <typename Number>
Number __shfl_xor_sync(unsigned /*mask*/, Number value, int distance) {
  using namespace cohort::lanes;
  Warp& warp = running->warps[threadIdx.x / kLanes];
  std::memcpy(&warp.values[threadIdx.x % kLanes], &value, sizeof value);
  warp.barrier.arrive_and_wait();
  std::memcpy(&value, &warp.values[(threadIdx.x % kLanes) ^ distance], sizeof value);
  warp.barrier.arrive_and_wait();
  return value;
}

template <typename Number>
void atomicAdd(Number* sum, Number term) {
  std::atomic_ref(*sum).fetch_add(term, std::memory_order_relaxed);
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

namespace cohort::lanes {

inline void run_block(unsigned threads, const std::function<void()>& kernel) {
  Running block{std::barrier(threads), std::deque<Warp>(threads / kLanes)};
  running = &block;
  blockDim.x = threads;
  std::vector<std::jthread> all;
  all.reserve(threads);
  for (unsigned index = 0; index < threads; ++index) {
    all.emplace_back([&, index] {
      threadIdx.x = index;
      kernel();
    });
  }
}

}  // namespace cohort::lanes
