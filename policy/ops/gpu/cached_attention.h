#pragma once

#include "policy/ops/ops.h"

/// Attention over a KV cache on a GPU. A token attends to its prefix and to its own sequence's keys
/// where they lie, with no copy.
namespace cohort::policy::gpu {

/// Builds the index that the functions below read, and uploads it. `segments` has only its list and
/// its window so far.
Segments describe_in_cache(const Segments& segments, const AttentionShape& shape, bool for_flash,
                           at::Device device);

/// Whether store_keys() can take these steps: its norms span exactly one head.
bool can_fuse(const QkvSteps& steps);

/// One kernel takes the steps and fills the cache. Returns the queries, with their heads folded as
/// `segments` says.
at::Tensor store_keys(const at::Tensor& projected, const QkvSteps& steps, const Segments& segments,
                      const KeyValues& cache);

/// Attends to the prefixes and to the sequences' own keys in two calls of flash attention, and
/// merges the results by their logsumexps. The keys and values are the cache's.
at::Tensor attend_with_flash(const Qkv& qkv, const Segments& segments, const Scoring& scoring);

/// The same in one kernel of cohort's, which takes any heads, but only a token for each segment.
at::Tensor decode_without_flash(const Qkv& qkv, const Segments& segments, const Scoring& scoring);

}  // namespace cohort::policy::gpu
