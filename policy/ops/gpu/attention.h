#pragma once

#include "policy/ops/ops.h"

/// Attention on a GPU for segments that share a prefix (the completions of one prompt), built from
/// variable-length flash attention, which knows only independent sequences.
namespace cohort::policy::gpu {

/// Builds the index that flash attention reads, and uploads it. `segments` has only its list and
/// its window so far.
Segments describe_in_batch(Segments segments, at::Device device);

/// Attention within the batch, for training. Each segment gets a copy of its prefix's keys and
/// values, since flash attention's backward pass cannot share any. To bound the copies, the
/// batch is cut into parts, and a part's copies last for its one call.
at::Tensor attention(const Qkv& qkv, const Segments& segments, const Scoring& scoring);

/// Attention for heads or images that flash attention does not take, with one call of LibTorch's
/// memory-efficient kernel for each segment. The keys and values are by slot.
at::Tensor wide_attention(const Qkv& qkv, const Segments& segments, double score_divisor);

}  // namespace cohort::policy::gpu
