#pragma once

#include <chrono>
#include <utility>

namespace cohort {

/// Measures wall time on the host. Work on a GPU counts in the lap in which the host waits for it.
class Stopwatch {
 public:
  /// Returns the seconds since the last lap, or since the start.
  double lap() {
    const auto before = std::exchange(last_, std::chrono::steady_clock::now());
    return std::chrono::duration<double>(last_ - before).count();
  }

 private:
  std::chrono::steady_clock::time_point last_ = std::chrono::steady_clock::now();
};

}  // namespace cohort
