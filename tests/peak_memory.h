#pragma once

#include <c10/core/Allocator.h>
#include <c10/util/ThreadLocalDebugInfo.h>

#include <functional>

namespace cohort {

/// The most bytes that new tensors held at once while `work` ran on this thread.
inline int64_t peak_memory(const std::function<void()>& work) {
  struct Counter : c10::MemoryReportingInfoBase {
    void reportMemoryUsage(void* /*data*/, int64_t change, size_t /*allocated*/,
                           size_t /*reserved*/, c10::Device /*device*/) override {
      peak = std::max(peak, held += change);
    }
    [[nodiscard]] bool memoryProfilingEnabled() const override { return true; }
    int64_t held = 0;
    int64_t peak = 0;
  };

  const auto counter = std::make_shared<Counter>();
  const c10::DebugInfoGuard guard(c10::DebugInfoKind::PROFILER_STATE, counter);
  work();
  return counter->peak;
}

}  // namespace cohort
