#include "learner/held_prompt.h"

#include <ATen/ops/cat.h>
#include <torch/csrc/autograd/autograd.h>

#include <utility>

#include "policy/ops/autograd.h"

namespace cohort::learner {

using policy::Qkv;
using policy::UnitWeights;

HeldPrompt::HeldPrompt(const policy::Decoder& decoder, const UnitWeights& root,
                       policy::Batch prompt)
    : decoder_(decoder), prompt_(std::move(prompt)), layers_(decoder.config().layers.size()) {
  layers_[0].input = decoder_.embed(root, prompt_).requires_grad_();
}

at::Tensor HeldPrompt::Shared::followed_by(const at::Tensor& own) {
  const auto backward = [this](const at::Tensor& both) -> policy::Grads {
    if (!grad.defined()) grad = both.new_zeros(rows.sizes(), at::kFloat);
    grad.add_(both.slice(0, 0, rows.size(0)));
    return {both.slice(0, rows.size(0))};
  };
  return policy::with_backward(at::cat({rows.detach(), own.detach()}), {own}, backward);
}

void HeldPrompt::forward(size_t layer, const UnitWeights& weights) {
  Layer& held = layers_[layer];
  const Qkv qkv = decoder_.before_attention(layer, weights, prompt_, held.input);
  held.keys.rows = qkv.key;
  held.values.rows = qkv.value.contiguous();  // a view would keep the queries alive too
  if (layer + 1 == layers_.size()) return;
  held.output = decoder_.after_attention(
      layer, weights, held.input,
      decoder_.attention(layer, prompt_, {qkv.query, held.keys.rows, held.values.rows}));
}

at::Tensor HeldPrompt::block(size_t layer, const UnitWeights& weights, const policy::Batch& batch,
                             const at::Tensor& hidden) {
  Layer& held = layers_[layer];
  if (!held.keys.rows.defined()) {
    forward(layer, weights);
    if (held.output.defined()) layers_[layer + 1].input = held.output.detach().requires_grad_();
    if (!has_backward_) held.input = held.output = at::Tensor();
  }
  const Qkv qkv = decoder_.before_attention(layer, weights, batch, hidden);
  return decoder_.after_attention(layer, weights, hidden,
                                  decoder_.attention(layer, batch,
                                                     {qkv.query, held.keys.followed_by(qkv.key),
                                                      held.values.followed_by(qkv.value)}));
}

void HeldPrompt::block_backward(size_t layer, const UnitWeights& weights) {
  if (!layers_[layer].keys.rows.requires_grad()) forward(layer, weights);
  const auto [input, keys, values, output] = std::exchange(layers_[layer], {});
  std::vector results = {keys.rows, values.rows};
  std::vector grads = {keys.grad.to(keys.rows.dtype()), values.grad.to(values.rows.dtype())};
  if (output.defined()) {
    results.push_back(output);
    grads.push_back(hidden_grad_);
  }
  torch::autograd::backward(results, grads);
  hidden_grad_ = input.grad();
}

void HeldPrompt::embed_backward(const UnitWeights& root) const {
  decoder_.embed_backward(root, prompt_, hidden_grad_);
}

}  // namespace cohort::learner
