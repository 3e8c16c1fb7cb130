#include "comm/buckets.h"

#include <ATen/ops/empty.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace cohort::comm {

at::Tensor empty_on_host(const at::Tensor& part) {
  if (part.is_cpu()) return part;
  return at::empty(part.sizes(), part.options().device(at::kCPU).pinned_memory(true));
}

at::Tensor on_host(const at::Tensor& part) {
  return part.is_cpu() ? part : empty_on_host(part).copy_(part);
}

uint64_t checksum_of(const at::Tensor& part) { return XXH3_64bits(part.data_ptr(), part.nbytes()); }

}  // namespace cohort::comm
