#pragma once

#include <chrono>

namespace cohort::comm {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

inline std::chrono::milliseconds in_milliseconds(Seconds time) {
  return std::chrono::ceil<std::chrono::milliseconds>(time);
}

}  // namespace cohort::comm
