#pragma once

#include <ATen/core/Tensor.h>

#include <string_view>
#include <vector>

#include "comm/protocol/training.h"
#include "learner/loss_terms.h"

namespace cohort::learner {

/// Sums a minibatch's metrics on the device, so that the host waits for them only once.
class Totals {
 public:
  Totals(at::Device device, std::vector<std::string_view> metrics);

  void add(const LossInputs& inputs, const TokenLosses& losses);
  void add_squares(const at::Tensor& squares);

  [[nodiscard]] comm::Trained read() const;

 private:
  enum Entry : uint8_t { kLoss, kGap, kGapMax, kSquares, kFirstMetric };

  std::vector<std::string_view> metrics_;
  at::Tensor sums_;
  double tokens_ = 0;
};

}  // namespace cohort::learner
