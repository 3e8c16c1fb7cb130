#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <span>

/// Weights travel as bytes. A "part" is one shard of one flat buffer of weights. It is sent in
/// pieces of a fixed size, called buckets.
namespace cohort::comm {

constexpr int64_t kZmqBucketBytes = 1 << 20;
constexpr int64_t kGlooBucketBytes = 16 << 20;
constexpr int64_t kNcclBucketBytes = 256 << 20;  // a blocking wait sleeps for milliseconds

/// Returns the part itself if it is on the CPU, and otherwise a copy in pinned memory. bytes_of(),
/// bucket_of() and checksum_of() need their tensor on the CPU.
at::Tensor on_host(const at::Tensor& part);

/// Returns the part itself if it is on the CPU, and otherwise uninitialized pinned memory of its
/// size, for a part that will be overwritten whole.
at::Tensor empty_on_host(const at::Tensor& part);

inline std::span<uint8_t> bytes_of(const at::Tensor& flat) {
  return {static_cast<uint8_t*>(flat.data_ptr()), flat.nbytes()};
}

/// The number of buckets in which the ZeroMQ transport sends a part.
inline int64_t count_buckets(const at::Tensor& part) {
  return (std::ssize(bytes_of(part)) + kZmqBucketBytes - 1) / kZmqBucketBytes;
}

inline std::span<uint8_t> bucket_of(const at::Tensor& part, int64_t index) {
  const auto rest = bytes_of(part).subspan(index * kZmqBucketBytes);
  return rest.first(std::min<size_t>(rest.size(), kZmqBucketBytes));
}

/// XXH3 of a whole part, so it does not depend on how the part travelled.
uint64_t checksum_of(const at::Tensor& part);

}  // namespace cohort::comm
