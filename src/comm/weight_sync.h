#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

namespace cohort::comm {

/// One unit of one version of the weights.
struct Bucket {
  int64_t version = -1;
  size_t unit = 0;
  std::vector<at::Tensor> buffers;  // flat, in their travelling dtype; undefined where unchanged
};

/// How weights get from the learner to a sampler, a bucket at a time.
class WeightTransport {
 public:
  virtual ~WeightTransport() = default;
  virtual void send(Bucket bucket) = 0;

  /// Returns that very bucket, or throws.
  virtual Bucket receive(int64_t version, size_t unit) = 0;
};

/// For a sampler in the learner's process, which takes turns with it and so may share its buffers.
class LocalTransport final : public WeightTransport {
 public:
  void send(Bucket bucket) override { sent_ = std::move(bucket); }
  Bucket receive(int64_t version, size_t unit) override;

 private:
  Bucket sent_;
};

}  // namespace cohort::comm
