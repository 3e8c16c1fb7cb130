#include "learner/held_prompt.h"

#include <algorithm>
#include <utility>

#include "learner/graph_cuts.h"
#include "policy/ops/autograd.h"

namespace cohort::learner {

using policy::Stream;
using policy::UnitWeights;

HeldPrompt::HeldPrompt(const policy::Decoder& decoder, const UnitWeights& root,
                       policy::Batch prompt)
    : decoder_(decoder), prompt_(std::move(prompt)) {
  const auto& layers = decoder.config().layers;
  const auto shares = [](const policy::LayerConfig& layer) {
    return layer.attention.kv_layer.has_value();
  };
  layers_.resize(std::ranges::find_if(layers, shares) - layers.begin());
  layers_[0].input = cut(decoder_.embed(root, prompt_));
}

void HeldPrompt::forward(size_t layer, const UnitWeights& weights) {
  Layer& held = layers_[layer];
  held.output =
      decoder_.block(layer, weights, prompt_, held.input,
                     {.kept = &held.memory, .ends_when_kept = layer + 1 == layers_.size()});
}

Stream HeldPrompt::block(size_t layer, const UnitWeights& weights, const policy::Batch& batch,
                         const Stream& stream) {
  if (layer >= layers_.size()) return decoder_.block(layer, weights, batch, stream);
  Layer& held = layers_[layer];
  if (!held.memory[0].defined()) {
    forward(layer, weights);
    if (layer + 1 < layers_.size()) layers_[layer + 1].input = cut(held.output);
    if (!has_backward_) held.input = held.output = {};
  }
  policy::Memory memory;
  for (size_t i = 0; i < memory.size(); ++i) {
    const auto add_to_sum = [&sum = held.memory_grads[i]](const at::Tensor& grad) {
      if (!sum.defined()) sum = grad.new_zeros(grad.sizes(), at::kFloat);
      sum.add_(grad);
      return policy::Grads(1);
    };
    memory[i] = policy::with_backward(held.memory[i].detach(), {stream.hidden}, add_to_sum);
  }
  return decoder_.block(layer, weights, batch, stream, {.held = &memory});
}

void HeldPrompt::block_backward(size_t layer, const UnitWeights& weights) {
  if (layer >= layers_.size()) return;
  Layer& held = layers_[layer];
  if (!held.memory[0].requires_grad()) forward(layer, weights);
  Roots roots;
  for (size_t i = 0; i < held.memory.size(); ++i) {
    roots.tensors.push_back(held.memory[i]);
    roots.grads.push_back(held.memory_grads[i].to(held.memory[i].dtype()));
  }
  if (layer + 1 < layers_.size())
    roots.add(held.output, std::exchange(layers_[layer + 1].input, {}));
  held = {.input = held.input};
  roots.backward();
}

void HeldPrompt::embed_backward(const UnitWeights& root) const {
  decoder_.embed_backward(root, prompt_, layers_[0].input);
}

}  // namespace cohort::learner
