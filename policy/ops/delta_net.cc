// Gated DeltaNet's ops in plain ATen. They are the reference, and serve a GPU but for decoding.
// None makes the host wait. Their backward passes compute the forward pass again, so that little is
// kept.
#include "policy/ops/delta_net.h"

#include <ATen/TensorOperators.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/linalg_solve_triangular.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/softplus.h>
#include <torch/csrc/autograd/autograd.h>

#include <cmath>
#include <ranges>

#include "policy/ops/autograd.h"

namespace cohort::policy {
namespace {

at::Tensor leaf_of(const at::Tensor& values) {
  return values.detach().to(at::kFloat).requires_grad_();
}

at::Tensor convolved(const at::Tensor& rows, const at::Tensor& taps, const at::Tensor& weight) {
  const at::Tensor windows = rows.index_select(0, taps.flatten()).unflatten(0, taps.sizes());
  return at::silu((windows * weight.squeeze(1).t()).sum(1));
}

struct WaveResult {
  at::Tensor outputs;  // [chunks · tokens, value_heads, value_dim]
  at::Tensor states;   // the last of each recurrence
};

// Within a chunk, let γᵢ be the sum of the log-decays up to token i, and Lᵢⱼ = exp(γᵢ − γⱼ) for j ≤
// i. With S the state before the chunk, the rows δᵢ = βᵢ (vᵢ − Sᵢᵀkᵢ) that the tokens add solve
//
//   (I + A) δ = β v − (β k exp γ) S,   where A is (β k kᵀ) ∘ L below the diagonal.
//
// That system is solved for both terms in all chunks at once. Only S is then carried from chunk to
// chunk.
WaveResult run_wave(const DeltaRule& inputs, const Recurrences::Wave& wave, at::Tensor states) {
  const int64_t heads = states.size(1);
  const int64_t key_dim = states.size(2);
  // Returns [chunks, heads, tokens, size]. A row of padding has β = 0 and a decay of 1, so it does
  // nothing.
  const auto in_chunks = [&](const at::Tensor& by_token) {
    return at::constant_pad_nd(by_token, {0, 0, 0, 0, 0, 1})
        .index_select(0, wave.rows.flatten())
        .unflatten(0, wave.rows.sizes())
        .transpose(1, 2)
        .to(at::kFloat);
  };
  const auto unit_length = [&](const at::Tensor& columns) {
    const at::Tensor x = in_chunks(columns.unflatten(1, {inputs.key_heads, key_dim}));
    return (x * (x.square().sum(-1, /*keepdim=*/true) + 1e-6).rsqrt())
        .unsqueeze(2)
        .expand({-1, -1, heads / inputs.key_heads, -1, -1})
        .flatten(1, 2);
  };
  const int64_t keys = inputs.key_heads * key_dim;
  const auto parts = inputs.qkv.split_with_sizes({keys, keys, heads * states.size(3)}, 1);
  const at::Tensor q = unit_length(parts[0]) / std::sqrt(key_dim);
  const at::Tensor k = unit_length(parts[1]);
  const at::Tensor v = in_chunks(parts[2].unflatten(1, {heads, -1}));
  const auto gates = inputs.gates.unsqueeze(2).chunk(2, 1);
  const at::Tensor beta = in_chunks(gates[0].sigmoid());
  const at::Tensor gamma = in_chunks(-inputs.rates.unsqueeze(1) * at::softplus(gates[1])).cumsum(2);
  const at::Tensor decays = (gamma - gamma.mT()).tril().exp().tril();

  at::Tensor solved = at::cat({beta * v, beta * k * gamma.exp()}, -1);
  if (wave.rows.size(1) > 1) {
    solved = at::linalg_solve_triangular(((beta * k).matmul(k.mT()) * decays).tril(-1), solved,
                                         /*upper=*/false, /*left=*/true, /*unitriangular=*/true);
  }
  const auto by_step = [&](const at::Tensor& all) { return all.split_with_sizes(wave.counts); };
  const at::Tensor last = gamma.slice(2, -1);
  const auto terms = solved.split_with_sizes({v.size(3), key_dim}, -1);
  const auto values = by_step(terms[0]);
  const auto recalls = by_step(terms[1]);
  const auto queries = by_step(q * gamma.exp());
  const auto scores = by_step(q.matmul(k.mT()) * decays);
  const auto writes = by_step((k * (last - gamma).exp()).mT());
  const auto whole_decays = by_step(last.exp());

  std::vector<at::Tensor> outputs;
  std::vector<at::Tensor> ended;  // the shortest first
  for (size_t step = 0; step < wave.counts.size(); ++step) {
    const int64_t count = wave.counts[step];
    if (count < states.size(0)) ended.push_back(states.slice(0, count).clone());
    const at::Tensor before = states.slice(0, 0, count);
    const at::Tensor delta = values[step] - recalls[step].matmul(before);
    outputs.push_back(queries[step].matmul(before) + scores[step].matmul(delta));
    states = whole_decays[step] * before + writes[step].matmul(delta);
  }
  ended.push_back(states);
  std::ranges::reverse(ended);
  return {at::cat(outputs).transpose(1, 2).flatten(0, 1),
          ended.size() == 1 ? states : at::cat(ended)};
}

at::Tensor first_states(const at::Tensor& states, const Recurrences::Wave& wave) {
  return states.index_select(0, wave.from.clamp_min(0))
      .masked_fill(wave.from.lt(0).view({-1, 1, 1, 1}), 0);
}

}  // namespace

AroundDeltaRule::AroundDeltaRule(const Ops& ops, const at::Tensor& projected,
                                 const DeltaNetWeights& weights, const Recurrences& recurrences,
                                 const at::Tensor& tails)
    : ops_(ops), weights_(weights), recurrences_(recurrences) {
  const int64_t channels = weights.convolution.value.size(0);
  const int64_t heads = weights.log_rates.value.numel();
  const auto parts =
      projected.split_with_sizes({channels, heads * weights.norm.value.numel(), 2 * heads}, 1);
  std::vector<at::Tensor> table = {projected.new_zeros({1, channels})};
  if (tails.defined()) table.push_back(tails.index_select(0, recurrences.read).flatten(0, 1));
  table.push_back(parts[0]);
  rows_ = at::cat(table);
  output_gates_ = parts[1];
  rule_gates_ = parts[2];
}

at::Tensor AroundDeltaRule::new_tails() const {
  const at::Tensor& tails = recurrences_.tails;
  return rows_.index_select(0, tails.flatten()).unflatten(0, tails.sizes());
}

DeltaRule AroundDeltaRule::inputs() const {
  const at::Tensor bias = tracked(weights_.step_bias, rows_);
  return {ops_.convolve(rows_, recurrences_.taps, weights_.convolution),
          rule_gates_.add(at::constant_pad_nd(bias, {bias.numel(), 0})).contiguous(),
          tracked(weights_.log_rates, rows_).exp(), weights_.key_heads};
}

at::Tensor AroundDeltaRule::finish(const at::Tensor& output) const {
  const at::Tensor normed = ops_.rms_norm(output, weights_.norm, weights_.eps).flatten(1);
  return ops_.glu(at::cat({output_gates_, normed}, 1), Activation::kSilu);
}

at::Tensor Ops::cached_delta_net(const at::Tensor& projected, const DeltaNetWeights& weights,
                                 const Recurrences& recurrences,
                                 const RecurrentStates& cache) const {
  const AroundDeltaRule around(*this, projected, weights, recurrences, cache.tails);
  cache.tails.index_copy_(0, recurrences.written, around.new_tails());
  return around.finish(delta_rule(around.inputs(), recurrences, cache.matrices));
}

at::Tensor Ops::convolve(const at::Tensor& rows, const at::Tensor& taps,
                         const Weight& weight) const {
  const at::Tensor x = rows.detach();
  return with_backward(
      convolved(x, taps, weight.value).to(dtype()), {rows},
      [x, taps, &weight](const at::Tensor& grad) -> Grads {
        const at::AutoGradMode grad_mode(true);
        const at::Tensor input = leaf_of(x);
        convolved(input, taps, tracked(weight, input)).backward(grad.to(at::kFloat));
        return {input.grad()};
      });
}

at::Tensor Ops::delta_rule(const DeltaRule& inputs, const Recurrences& recurrences,
                           const at::Tensor& states) const {
  const at::NoGradGuard no_grad;
  const int64_t tokens = inputs.qkv.size(0);
  const at::Tensor outputs = inputs.qkv.new_empty({tokens + 1, states.size(1), states.size(3)});
  for (const Recurrences::Wave& wave : recurrences.waves) {
    const WaveResult result = run_wave(inputs, wave, first_states(states, wave));
    outputs.index_copy_(0, wave.rows.flatten(), result.outputs.to(dtype()));
    states.index_copy_(0, wave.to, result.states.index_select(0, wave.kept));
  }
  return outputs.slice(0, 0, tokens);
}

DeltaRule Ops::delta_rule_backward(const DeltaRule& inputs, const Recurrences& recurrences,
                                   const at::Tensor& states, const at::Tensor& grad,
                                   const at::Tensor& state_grads) const {
  const at::AutoGradMode grad_mode(true);
  const DeltaRule leaves{leaf_of(inputs.qkv), leaf_of(inputs.gates), leaf_of(inputs.rates),
                         inputs.key_heads};
  const at::Tensor padded_grad = at::constant_pad_nd(grad, {0, 0, 0, 0, 0, 1});
  for (const Recurrences::Wave& wave : std::views::reverse(recurrences.waves)) {
    const at::Tensor all_states = leaf_of(states);
    const WaveResult result = run_wave(leaves, wave, first_states(all_states, wave));
    torch::autograd::backward({result.outputs, result.states.index_select(0, wave.kept)},
                              {padded_grad.index_select(0, wave.rows.flatten()).to(at::kFloat),
                               state_grads.index_select(0, wave.to)});
    state_grads.add_(all_states.grad());
  }
  return {leaves.qkv.grad(), leaves.gates.grad(), leaves.rates.grad()};
}

}  // namespace cohort::policy
