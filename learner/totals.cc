#include "learner/totals.h"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/zeros.h>

namespace cohort::learner {

Totals::Totals(at::Device device, std::vector<std::string_view> metrics)
    : metrics_(std::move(metrics)),
      sums_(at::zeros({kFirstMetric + std::ssize(metrics_)},
                      at::device(device).dtype(at::kDouble))) {}

void Totals::add(const LossInputs& inputs, const TokenLosses& losses) {
  const at::NoGradGuard no_grad;
  const at::Tensor gaps = inputs.old_logprobs.sub(inputs.sampler_logprobs).abs();
  tokens_ += static_cast<double>(gaps.numel());
  sums_[kLoss].add_(losses.loss.sum());
  sums_[kGap].add_(gaps.sum());
  sums_[kGapMax].clamp_min_(gaps.max());
  for (int64_t i = 0; i < std::ssize(metrics_); ++i)
    sums_[kFirstMetric + i].add_(losses.metrics[i].sum());
}

void Totals::add_squares(const at::Tensor& squares) { sums_[kSquares].add_(squares); }

comm::Trained Totals::read() const {
  const at::Tensor sums = sums_.cpu();
  const auto* of = sums.const_data_ptr<double>();
  comm::Trained trained{.tokens = tokens_,
                        .loss = of[kLoss],
                        .gap = of[kGap],
                        .gap_max = of[kGapMax],
                        .grad_squares = of[kSquares]};
  for (size_t i = 0; i < metrics_.size(); ++i)
    trained.metrics.emplace(metrics_[i], of[kFirstMetric + i]);
  return trained;
}

}  // namespace cohort::learner
