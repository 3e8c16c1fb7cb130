#pragma once

#include <variant>

#include "policy/ops/gpu/kernels/block.h"
#include "policy/ops/gpu/kernels/draw.h"
#include "policy/ops/gpu/kernels/head.h"
#include "policy/ops/gpu/kernels/optimizer.h"

/// The arithmetic of cohort's own GPU kernels, which compiles for the host too. A team of threads
/// computes one row. It offers, each ending in a barrier:
///   team.each(n, f)   calls f(i) for every i below n, in any order
///   team.sum(n, f)    gives all members the sum of f(i), in f's type
///   team.max(n, f)    and the largest, of floats
namespace cohort::policy::gpu {

using Kernel =
    std::variant<RmsNorm, RmsNormBackward, Rope, Swiglu, SwigluBackward, Quantise, StoreInCache,
                 JoinPrefix, LogSoftmax, PickLogprobs, LogitsBackward, Draw, SumSquares, AdamW>;

}  // namespace cohort::policy::gpu
