#pragma once

#include <algorithm>
#include <chrono>
#include <utility>

namespace cohort {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

inline std::chrono::milliseconds in_milliseconds(Seconds time) {
  return std::chrono::ceil<std::chrono::milliseconds>(time);
}

/// Measures how long a polling loop has waited. It must be called several times a second: a gap
/// counts as half a second at most, since a longer one means that the whole job was suspended,
/// which is no peer's fault.
class WaitTimer {
 public:
  Seconds operator()() {
    const Clock::time_point before = std::exchange(last_, Clock::now());
    return total_ += std::min<Seconds>(last_ - before, Seconds(0.5));
  }

 private:
  Clock::time_point last_ = Clock::now();
  Seconds total_{};
};

}  // namespace cohort
