#pragma once

#include "policy/ops/ops.h"

/// Segments with shared prefixes, as the sequences that flash attention knows. The functions are
/// those of Ops.
namespace cohort::policy::gpu {

Segments describe(std::vector<Segment> list, Keys keys, at::Device device);

/// Each segment gets a copy of its prefix's keys and values, since the backward pass of flash
/// attention cannot share any. The copies last for one call.
at::Tensor attention(const Qkv& qkv, const Segments& segments);

/// Attends to the prefixes and to the own keys where they lie, and joins the two results.
at::Tensor cached_attention(const Qkv& qkv, const Segments& segments, const KeyValues& cache);

}  // namespace cohort::policy::gpu
