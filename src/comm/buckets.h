#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <span>

/// Weights travel as bytes: each shard of each flat buffer is a part, and a part is cut into
/// buckets.
namespace cohort::comm {

constexpr int64_t kStreamBucketBytes = 1 << 20;
constexpr int64_t kGlooBucketBytes = 16 << 20;
constexpr int64_t kNcclBucketBytes = 256 << 20;  // a blocking wait sleeps for milliseconds

/// Returns the part itself, or a copy of one that is on a GPU. The functions below read only these.
at::Tensor on_host(const at::Tensor& part);

/// The same without the copying, for a part that will be written whole.
at::Tensor room_on_host(const at::Tensor& part);

inline std::span<uint8_t> bytes_of(const at::Tensor& flat) {
  return {static_cast<uint8_t*>(flat.data_ptr()), flat.nbytes()};
}

inline int64_t count_buckets(const at::Tensor& part) {
  return (std::ssize(bytes_of(part)) + kStreamBucketBytes - 1) / kStreamBucketBytes;
}

inline std::span<uint8_t> bucket_of(const at::Tensor& part, int64_t index) {
  const auto rest = bytes_of(part).subspan(index * kStreamBucketBytes);
  return rest.first(std::min<size_t>(rest.size(), kStreamBucketBytes));
}

/// XXH3 of a whole part, so it does not depend on how the part travelled.
uint64_t checksum_of(const at::Tensor& part);

}  // namespace cohort::comm
