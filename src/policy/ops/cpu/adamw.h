#pragma once

#include "policy/ops/adamw.h"
#include "policy/ops/cpu/matrix.h"

namespace cohort::policy::cpu {

/// Each is one row. All but `value` have the master's dtype.
struct AdamWRows {
  Matrix master;
  Matrix grad;
  Matrix exp_avg;
  Matrix exp_avg_sq;
  Matrix value;  // it may be the master itself
  Dither dither;
};

/// Clips, updates, rounds and sums in one pass over the memory.
UpdateSums<double> adamw(const AdamWRows& rows, const AdamWStep& step);

}  // namespace cohort::policy::cpu
