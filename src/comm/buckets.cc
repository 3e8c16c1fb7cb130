#include "comm/buckets.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace cohort::comm {

uint64_t checksum_of(const at::Tensor& part) { return XXH3_64bits(part.data_ptr(), part.nbytes()); }

}  // namespace cohort::comm
