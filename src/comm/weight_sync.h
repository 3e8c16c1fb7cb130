#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

namespace cohort::comm {

/// One version of the weights: flat buffers in their travelling dtype, in the model's order.
struct WeightVersion {
  int64_t version = -1;
  std::vector<at::Tensor> buckets;
};

/// How weights get from the learner to a sampler.
class WeightTransport {
 public:
  virtual ~WeightTransport() = default;

  /// Returns the number of bytes that moved.
  virtual int64_t send(WeightVersion weights) = 0;

  /// Returns all of that version, or throws.
  virtual WeightVersion receive(int64_t version) = 0;
};

/// For a sampler in the learner's process, which takes turns with it and so shares its buffers.
class LocalTransport final : public WeightTransport {
 public:
  int64_t send(WeightVersion weights) override;
  WeightVersion receive(int64_t version) override;

 private:
  WeightVersion sent_;
};

}  // namespace cohort::comm
