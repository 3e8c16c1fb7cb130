#pragma once

#include <cstdint>

namespace cohort::run {

/// The peak resident bytes of the processes that hold no model. They depend on the user's data,
/// tokenizer and rewards, so they are measured rather than estimated.
struct ProcessMemory {
  int64_t supervisor = 0;
  int64_t text_worker = 0;
  int64_t reward_process = 0;  // the largest
};

/// Measures this process, the text worker that is its child, and that one's children.
ProcessMemory measure_processes();

}  // namespace cohort::run
