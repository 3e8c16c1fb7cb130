#include "learner/learner.h"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/tensor.h>

#include <algorithm>

#include "learner/loss.h"

namespace cohort::learner {
namespace {

void add_to(comm::Trained& totals, const LossInputs& inputs, const TokenLosses& losses) {
  const at::NoGradGuard no_grad;
  const auto sum = [](const at::Tensor& values) { return values.sum().item<double>(); };
  const at::Tensor gaps = inputs.old_logprobs.sub(inputs.sampler_logprobs).abs();
  totals.tokens += static_cast<double>(gaps.numel());
  totals.loss += sum(losses.loss);
  if (losses.kl.defined()) totals.kl += sum(losses.kl);
  totals.clipped += sum(losses.clipped);
  totals.gap += sum(gaps);
  totals.gap_max = std::max(gaps.max().item<double>(), totals.gap_max);
}

}  // namespace

Learner::Learner(const policy::Decoder& decoder, const policy::ModelFiles& files,
                 const comm::Mesh& mesh, const Options& options)
    : decoder_(decoder),
      options_(options),
      policy_(decoder, load_units(files, decoder.ops().precision(), mesh.shards, options.is_frozen),
              mesh, options),
      optimizer_(decoder_.ops(), policy_.units(), options.optimizer) {
  if (options.grpo.beta != 0)
    reference_.emplace(decoder, frozen_copy(policy_.units()), mesh, options);
}

Pass::Input Learner::input_of(const MicroBatch& piece) const {
  return {decoder_.make_batch(piece.ids, piece.segments, piece.outputs),
          policy::index_tensor(piece.targets)};
}

void Learner::observe(const comm::Train& request, const Pulse& pulse) {
  const std::vector<MicroBatch> pieces = pack(request.groups, options_.micro_batch_tokens);
  for (int64_t index = 0; index < request.passes; ++index) {
    Pass pass{.pulse = pulse};
    if (index < std::ssize(pieces)) pass.input = input_of(pieces[index]);
    old_logprobs_[{request.minibatch, index}] = policy_.logprobs(pass);
  }
}

comm::Trained Learner::train(const comm::Train& request, const Pulse& pulse) {
  for (const AdamW::State& state : optimizer_.states()) state.buffer.grad.zero_();
  const std::vector<MicroBatch> pieces = pack(request.groups, options_.micro_batch_tokens);
  comm::Trained totals;
  for (int64_t index = 0; index < request.passes; ++index) {
    Pass pass{.is_last = index + 1 == request.passes, .pulse = pulse};
    LossInputs inputs;
    if (index < std::ssize(pieces)) {
      const MicroBatch& piece = pieces[index];
      pass.input = input_of(piece);
      inputs.sampler_logprobs = at::tensor(piece.sampler_logprobs);
      inputs.advantages = at::tensor(piece.advantages);
      inputs.completions = policy::index_tensor(piece.completions);
    }
    const at::Tensor reference = reference_ ? reference_->logprobs(pass) : at::Tensor();
    policy_.accumulate_gradient(pass, [&](const at::Tensor& logprobs) {
      inputs.logprobs = logprobs.to(at::kDouble);
      at::Tensor& old = old_logprobs_[{request.minibatch, index}];
      if (request.is_first) old = logprobs.detach();
      inputs.old_logprobs = old.to(at::kDouble);
      if (reference_) inputs.reference_logprobs = reference.to(at::kDouble);
      const TokenLosses losses = token_losses(inputs, options_.grpo);
      add_to(totals, inputs, losses);
      return losses.loss.sum().mul(request.token_weight * request.loss_scale);
    });
  }

  for (const AdamW::State& state : optimizer_.states()) {
    if (request.loss_scale != 1) state.buffer.grad.div_(request.loss_scale);
    totals.grad_squares += decoder_.ops().sum_of_squares(state.buffer.grad.to(at::kFloat));
  }
  return totals;
}

}  // namespace cohort::learner
