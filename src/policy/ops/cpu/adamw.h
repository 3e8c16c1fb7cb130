#pragma once

#include "policy/ops/adamw.h"
#include "policy/ops/cpu/matrix.h"

namespace cohort::policy::cpu {

/// Counts of weights.
struct Moved {
  int64_t meant = 0;  // whose update was not 0
  int64_t lost = 0;   // of those, which rounding left as they were
};

/// Each is one row. All but `value` have the master's dtype.
struct AdamWRows {
  Matrix master;
  Matrix grad;
  Matrix exp_avg;
  Matrix exp_avg_sq;
  Matrix value;  // it may be the master itself
};

/// Clips, updates, rounds and counts in one pass over the memory.
Moved adamw(const AdamWRows& rows, const AdamWStep& step);

}  // namespace cohort::policy::cpu
