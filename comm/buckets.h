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

/// Only the bytes of a tensor on the CPU may be read.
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

}  // namespace cohort::comm
