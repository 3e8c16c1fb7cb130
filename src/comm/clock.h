#pragma once

#include <algorithm>
#include <chrono>
#include <utility>

namespace cohort::comm {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

inline std::chrono::milliseconds in_milliseconds(Seconds time) {
  return std::chrono::ceil<std::chrono::milliseconds>(time);
}

/// Measures a wait in which it is read several times a second. A longer pause was a stop of the
/// whole job, which is no peer's fault, and is left out.
class Waited {
 public:
  Seconds operator()() {
    const Clock::time_point before = std::exchange(last_, Clock::now());
    return total_ += std::min<Seconds>(last_ - before, Seconds(0.5));
  }

 private:
  Clock::time_point last_ = Clock::now();
  Seconds total_{};
};

}  // namespace cohort::comm
