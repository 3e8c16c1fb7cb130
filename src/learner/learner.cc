#include "learner/learner.h"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/tensor.h>

#include <algorithm>
#include <cmath>

#include "learner/loss.h"
#include "learner/packing.h"
#include "learner/schedule.h"

namespace cohort::learner {
namespace {

/// Sums over the tokens that were computed.
struct Totals {
  double tokens = 0;
  double loss = 0;
  double kl = 0;
  double clipped = 0;
  double gap = 0;
  double gap_max = 0;

  void add(const LossInputs& inputs, const TokenLosses& losses) {
    const at::NoGradGuard no_grad;
    const auto sum = [](const at::Tensor& values) { return values.sum().item<double>(); };
    const at::Tensor gaps = inputs.old_logprobs.sub(inputs.sampler_logprobs).abs();
    tokens += static_cast<double>(gaps.numel());
    loss += sum(losses.loss);
    if (losses.kl.defined()) kl += sum(losses.kl);
    clipped += sum(losses.clipped);
    gap += sum(gaps);
    gap_max = std::max(gaps.max().item<double>(), gap_max);
  }
};

}  // namespace

Learner::Learner(const policy::Decoder& decoder, const policy::ModelFiles& files,
                 const Options& options, int64_t steps)
    : decoder_(decoder),
      options_(options),
      steps_(steps),
      policy_(decoder, files, Training::kAllWeights),
      optimizer_(policy_.buffers(), options.optimizer) {
  if (options.grpo.beta != 0) reference_.emplace(decoder, files, Training::kFrozen);
}

comm::Trained Learner::accumulate_gradient(std::span<const comm::Group> groups,
                                           const std::function<void()>& after_pass) const {
  // Without KL a zero advantage has no gradient. Its tokens are skipped, and still count here.
  const double weight = 1 / static_cast<double>(std::max<int64_t>(1, loss_tokens(groups)));
  Totals totals;
  for (const MicroBatch& piece : pack(groups, options_.micro_batch_tokens, !reference_)) {
    const policy::Batch batch = decoder_.make_batch(piece.ids, piece.segments, piece.outputs);
    const at::Tensor targets = policy::index_tensor(piece.targets);
    LossInputs inputs{.sampler_logprobs = at::tensor(piece.sampler_logprobs),
                      .advantages = at::tensor(piece.advantages)};
    if (reference_)
      inputs.reference_logprobs = reference_->logprobs(batch, targets).to(at::kDouble);
    policy_.accumulate_gradient(batch, targets, [&](const at::Tensor& logprobs) {
      inputs.logprobs = logprobs.to(at::kDouble);
      inputs.old_logprobs = inputs.logprobs.detach();  // as there is one update per batch
      const TokenLosses losses = token_losses(inputs, options_.grpo);
      totals.add(inputs, losses);
      return losses.loss.sum().mul(weight);
    });
    after_pass();
  }

  comm::Trained report{.loss = totals.loss * weight, .clip_ratio = totals.clipped * weight};
  if (reference_) report.kl = totals.kl * weight;
  if (totals.tokens > 0) {
    report.gap_mean = totals.gap / totals.tokens;
    report.gap_max = totals.gap_max;
  }
  return report;
}

comm::Trained Learner::train(std::span<const comm::Group> groups,
                             const std::function<void()>& after_pass) {
  for (const Buffer& buffer : policy_.buffers()) buffer.grad.zero_();
  comm::Trained report = accumulate_gradient(groups, after_pass);

  double squares = 0;
  for (const Buffer& buffer : policy_.buffers())
    squares += decoder_.ops().sum_of_squares(buffer.grad);
  report.grad_norm = std::sqrt(squares);
  report.learning_rate = learning_rate(options_.optimizer, optimizer_.updates(), steps_);
  report.skipped = !std::isfinite(report.grad_norm);
  if (!report.skipped) {
    optimizer_.step(report.learning_rate, report.grad_norm);
    policy_.round_masters();
  }
  return report;
}

comm::WeightVersion Learner::weights(int64_t version) const {
  comm::WeightVersion weights{version};
  for (const Buffer& buffer : policy_.buffers()) weights.buckets.push_back(buffer.value);
  return weights;
}

policy::NamedTensors Learner::named_weights() const {
  policy::NamedTensors tensors;
  for (const Buffer& buffer : policy_.buffers()) {
    for (const policy::Parameter& parameter : buffer.layout.parameters) {
      tensors.emplace_back(parameter.name, parameter.view(buffer.value));
    }
  }
  return tensors;
}

}  // namespace cohort::learner
