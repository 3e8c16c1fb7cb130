#pragma once

#include <cstdint>
#include <functional>

namespace cohort::policy::cpu {

/// Calls body(begin, end) for each range of `grain` items, on LibTorch's threads. The ranges do not
/// depend on the number of threads, and each thread takes the next one when it is free.
void parallel(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& body);

int thread_count();

constexpr int64_t ceil_div(int64_t value, int64_t divisor) {
  return (value + divisor - 1) / divisor;
}

}  // namespace cohort::policy::cpu
