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
  const auto has_no_cache = [](const policy::LayerConfig& layer) {
    return layer.mixer->needs().cached == 0 && !layer.mixer->needs().has_state();
  };
  layers_.resize(std::ranges::find_if(layers, has_no_cache) - layers.begin());
  layers_[0].input = cut(decoder_.embed(root, prompt_));
}

void HeldPrompt::forward(const UnitWeights& weights) {
  const size_t layer = weights.layer();
  Layer& held = layers_[layer];
  held.output = decoder_.block(
      weights, prompt_, held.input,
      {.kept = &held.cache, .ends_when_kept = layer + 1 == layers_.size() && !prompt_.balance});
}

Stream HeldPrompt::block(const UnitWeights& weights, const policy::Batch& batch,
                         const Stream& stream) {
  const size_t layer = weights.layer();
  if (layer >= layers_.size()) return decoder_.block(weights, batch, stream);
  Layer& held = layers_[layer];
  if (held.cache.empty()) {
    forward(weights);
    held.cache_grads.resize(held.cache.size());
    if (layer + 1 < layers_.size()) layers_[layer + 1].input = cut(held.output);
    if (!has_backward_) held.input = held.output = {};
  }
  policy::LayerCache cache(held.cache.size());
  for (size_t i = 0; i < cache.size(); ++i) {
    const auto add_to_sum = [&sum = held.cache_grads[i]](const at::Tensor& grad) {
      if (!sum.defined()) sum = grad.new_zeros(grad.sizes(), at::kFloat);
      sum.add_(grad);
      return policy::Grads(1);
    };
    cache[i] = policy::with_backward(held.cache[i].detach(), {stream.hidden}, add_to_sum);
  }
  return decoder_.block(weights, batch, stream, {.prompt = &cache});
}

void HeldPrompt::block_backward(const UnitWeights& weights) {
  const size_t layer = weights.layer();
  if (layer >= layers_.size()) return;
  Layer& held = layers_[layer];
  if (!held.cache[0].requires_grad()) forward(weights);
  Roots roots;
  for (size_t i = 0; i < held.cache.size(); ++i) {
    roots.tensors.push_back(held.cache[i]);
    roots.grads.push_back(held.cache_grads[i].to(held.cache[i].dtype()));
  }
  if (layer + 1 < layers_.size()) {
    roots.add(held.output, std::exchange(layers_[layer + 1].input, {}));
  } else if (prompt_.balance) {  // whose gradient is added on the way through the router
    roots.tensors.push_back(held.output.hidden);
    roots.grads.push_back(held.output.hidden.new_zeros(held.output.hidden.sizes()));
  }
  held = {.input = held.input};
  roots.backward();
}

void HeldPrompt::embed_backward(const UnitWeights& root) const {
  decoder_.embed_backward(root, prompt_, layers_[0].input);
}

}  // namespace cohort::learner
