#pragma once

#include "policy/ops/adamw.h"
#include "policy/ops/cpu/matrix.h"

namespace cohort::policy::cpu {

/// The tensors of one AdamW update, each as one row. All but `value` have the master's dtype.
struct AdamWRows {
  Matrix master;
  Matrix grad;
  Matrix exp_avg;
  Matrix exp_avg_sq;
  Matrix value;  // the master rounded to the compute dtype; it may be the master itself
  Dither dither;
};

/// Scales the gradient, applies AdamW, rounds the master to the value and sums the update's
/// metrics, all in one pass over the memory.
UpdateSums<double> adamw(const AdamWRows& rows, const AdamWStep& step);

}  // namespace cohort::policy::cpu
