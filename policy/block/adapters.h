#pragma once

#include <functional>

#include "policy/model/weights.h"
#include "policy/ops/ops.h"

/// The LoRA factors of a stack of projections are joined into one A and one block-diagonal B, which
/// also has the scale. So in sampling a stack's adapters take two matmuls and nothing else. They
/// are not merged into the stack's matrix, whose rounding would erase their small update.
namespace cohort::policy {

/// Makes the fused factors. A block has no adapters without them.
void fuse_adapters(const BlockStacks& stacks, double scale, const Ops& ops, UnitWeights& weights);

/// Runs a block's backward pass, and adds the gradient of each fused B to those of its parts.
void differentiate_adapters(const BlockStacks& stacks, double scale, UnitWeights& weights,
                            const std::function<void()>& backward);

}  // namespace cohort::policy
