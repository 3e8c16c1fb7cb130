#pragma once

#include <cstdint>

namespace cohort::run {

/// The peak resident bytes of the processes that do not hold the policy. They depend on the user's
/// data, tokenizer and rewards, so they are measured rather than estimated.
struct ProcessMemory {
  int64_t supervisor = 0;
  int64_t text_worker = 0;
  int64_t reward_process = 0;  // the largest
  int64_t helpers = 0;         // those of reward models, a Python loss and vision towers together

  [[nodiscard]] int64_t total(int64_t reward_workers) const {
    return supervisor + text_worker + (reward_workers * reward_process) + helpers;
  }
};

/// Measures this process, the text worker that is its child, and that one's children.
ProcessMemory measure_processes();

}  // namespace cohort::run
