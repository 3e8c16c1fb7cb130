#include "learner/model.h"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/zeros_like.h>

namespace cohort::learner {
namespace {

Buffer load(const policy::ModelFiles& files, const policy::BufferLayout& layout,
            at::ScalarType compute_dtype, Training training) {
  const at::ScalarType dtype = layout.kind == policy::Kind::kMatrix ? compute_dtype : at::kFloat;
  if (training == Training::kFrozen) return {layout, files.read(layout, dtype)};
  const at::Tensor master = files.read(layout, at::kFloat);
  return {layout, master.to(dtype), master, at::zeros_like(master)};
}

/// One unit's graph, cut off from its neighbours'.
struct Activation {
  at::Tensor input;
  at::Tensor output;
};

}  // namespace

Model::Model(policy::Decoder decoder, const policy::ModelFiles& files, Training training)
    : decoder_(std::move(decoder)) {
  const std::vector<policy::UnitLayout> units = policy::unit_layouts(decoder_.config());
  for (size_t unit = 0; unit < units.size(); ++unit) {
    policy::UnitWeights& weights = unit == 0 ? root_ : blocks_.emplace_back();
    for (const policy::BufferLayout& layout : units[unit]) {
      const Buffer& buffer =
          buffers_.emplace_back(load(files, layout, decoder_.ops().dtype(), training));
      weights.bind(layout, buffer.value, buffer.grad);
    }
  }
}

void Model::round_masters() const {
  for (const Buffer& buffer : buffers_) {
    if (!buffer.value.is_same(buffer.master)) buffer.value.copy_(buffer.master);
  }
}

at::Tensor Model::logprobs(const policy::Batch& batch, const at::Tensor& targets) const {
  const at::NoGradGuard no_grad;
  at::Tensor hidden = policy::Decoder::embed(root_, batch);
  for (const policy::UnitWeights& block : blocks_) hidden = decoder_.block(block, batch, hidden);
  return decoder_.logprobs(root_, batch, hidden, targets);
}

void Model::accumulate_gradient(const policy::Batch& batch, const at::Tensor& targets,
                                const std::function<at::Tensor(const at::Tensor&)>& loss) const {
  std::vector<Activation> activations;
  at::Tensor hidden = policy::Decoder::embed(root_, batch).requires_grad_();
  for (const policy::UnitWeights& block : blocks_) {
    activations.push_back({hidden, decoder_.block(block, batch, hidden)});
    hidden = activations.back().output.detach().requires_grad_();
  }

  loss(decoder_.logprobs(root_, batch, hidden, targets)).backward();
  at::Tensor grad = hidden.grad();
  for (; !activations.empty(); activations.pop_back()) {
    activations.back().output.backward(grad);
    grad = activations.back().input.grad();
  }
  policy::Decoder::embed_backward(root_, batch, grad);
}

}  // namespace cohort::learner
