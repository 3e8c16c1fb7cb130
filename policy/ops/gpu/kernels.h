#pragma once

#include <variant>

#include "policy/ops/gpu/kernels/block.h"
#include "policy/ops/gpu/kernels/cache.h"
#include "policy/ops/gpu/kernels/checksum.h"
#include "policy/ops/gpu/kernels/delta_net.h"
#include "policy/ops/gpu/kernels/experts.h"
#include "policy/ops/gpu/kernels/head.h"
#include "policy/ops/gpu/kernels/optimizer.h"
#include "policy/ops/gpu/kernels/sample.h"

/// cohort's own GPU kernels, which compile for the host too. A kernel is a struct of arguments
/// whose operator()(team, row) computes one row. The team is the threads that share that row: a
/// thread block on a GPU. It has four operations, each of which ends in a barrier:
///   team.each(n, f)       calls f(i) for every i below n, in any order
///   team.sum(n, f)        gives every thread the sum of f(i), in f's type
///   team.max(n, f)        gives every thread the largest f(i), as a float
///   team.histogram(n, f)  adds each Tally f(i) to its bin, and gives every thread the kBins bins,
///                         which last until the next histogram
namespace cohort::policy::gpu {

using Kernel = std::variant<RmsNorm, AddAndNorm, RmsNormBackward, Rope, Glu, GluBackward, Quantise,
                            Widen, PrepareQkv, JoinPrefix, AttendToCache, DeltaNetStep,
                            ChooseExperts, SortByExpert, SumRows, SumRowsBackward, LogSoftmax,
                            PickLogprobs, LogitsBackward, Sample, SumSquares, AdamW, Checksum>;

}  // namespace cohort::policy::gpu
