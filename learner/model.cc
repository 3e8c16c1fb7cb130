#include "learner/model.h"

#include <ATen/core/grad_mode.h>

#include <numeric>

namespace cohort::learner {
namespace {

using policy::Decoder;
using policy::UnitWeights;

/// The two ends of one block's autograd graph, which is detached from those of its neighbours.
struct Activation {
  at::Tensor input;
  at::Tensor output;  // undefined with activation checkpointing
};

std::deque<size_t> first_to_last(size_t units) {
  std::deque<size_t> order(units);
  std::iota(order.begin(), order.end(), 0);
  return order;
}

/// Gets a unit's unsharded gradient buffers, and points `weights` at them.
std::vector<at::Tensor> begin_gradient(const GradientReducer& reducer, const Unit& unit,
                                       UnitWeights& weights) {
  std::vector<at::Tensor> grads = reducer.begin(unit);
  for (size_t i = 0; i < unit.size(); ++i) {
    if (unit[i].trains()) weights.bind_gradient(unit[i].layout, grads[i]);
  }
  return grads;
}

}  // namespace

Model::Model(Decoder decoder, std::vector<Unit> units, comm::Mesh mesh, const Options& options)
    : decoder_(std::move(decoder)),
      units_(std::move(units)),
      mesh_(std::move(mesh)),
      options_(options) {}

UnitGatherer Model::gather_in_order(UnitGatherer::Buffers which) const {
  return {units_, mesh_.shards, first_to_last(units_.size()), which};
}

UnitWeights Model::bind(size_t unit, const std::vector<at::Tensor>& values) const {
  UnitWeights weights;
  for (size_t i = 0; i < values.size(); ++i) {
    const policy::BufferLayout& layout = units_[unit][i].layout;
    weights.bind(layout, values[i].to(layout.dtype(decoder_.ops().precision())));
  }
  return weights;
}

// Whether a unit stays gathered between the forward and the backward pass. The root and the last
// block always do, since the backward pass begins with them.
bool Model::stays_for_backward(size_t unit) const {
  const bool is_needed_next = unit == 0 || unit + 1 == units_.size();
  return is_needed_next || options_.sharding == Sharding::kShardGradOp;
}

// The order of accumulate_gradient()'s all-gathers: every unit, then the freed ones in reverse.
std::deque<size_t> Model::training_order() const {
  std::deque<size_t> order = first_to_last(units_.size());
  for (size_t unit = units_.size() - 1; unit > 0; --unit) {
    if (!stays_for_backward(unit)) order.push_back(unit);
  }
  return order;
}

at::Tensor Model::logprobs(const Pass& pass) const {
  const at::NoGradGuard no_grad;
  UnitGatherer gatherer = gather_in_order();
  const UnitWeights root = bind(0, gatherer.next());
  at::Tensor hidden;
  pass.compute([&](const Pass::Input& input) { hidden = Decoder::embed(root, input.batch); });
  for (size_t unit = 1; unit < units_.size(); ++unit) {
    const UnitWeights block = bind(unit, gatherer.next());
    pass.compute(
        [&](const Pass::Input& input) { hidden = decoder_.block(block, input.batch, hidden); });
    pass.on_progress();
  }
  at::Tensor logprobs;
  pass.compute([&](const Pass::Input& input) {
    logprobs = decoder_.logprobs(root, input.batch, hidden, input.targets);
  });
  return logprobs;
}

// The forward loop gathers a block's weights, runs the block and frees them, while the next block's
// all-gather is in flight. Each output is detached, so every block has an autograd graph of its own
// and the backward pass can be driven one block at a time.
//
// The loss's backward() covers only the LM head and the final norm, and leaves the gradient of the
// last block's output in hidden.grad(). The backward loop then gathers each block again, recomputes
// it if activations are checkpointed, and backpropagates hidden.grad() to the block's input. The
// ops add the weights' gradients to unsharded buffers, whose reduce-scatter overlaps the next
// block's backward pass. The root is reduced last, since the embedding's gradient comes last.
//
// Only the work inside compute() is skipped by a rank that has no tokens or has failed, so every
// rank makes the same collective calls.
void Model::accumulate_gradient(const Pass& pass,
                                const std::function<at::Tensor(const at::Tensor&)>& loss) const {
  UnitGatherer gatherer(units_, mesh_.shards, training_order());
  std::vector<UnitWeights> weights(units_.size());  // the autograd graphs point into this vector
  std::vector<Activation> activations(units_.size());
  at::Tensor hidden;
  const auto compute = [&](const std::function<void(const Pass::Input&)>& work) {
    pass.compute(work);
    if (pass.failure) activations.clear();  // the collective calls may need their memory
  };

  UnitWeights& root = weights[0] = bind(0, gatherer.next());
  compute([&](const Pass::Input& input) {
    hidden = Decoder::embed(root, input.batch).requires_grad_();
  });
  for (size_t unit = 1; unit < units_.size(); ++unit) {
    weights[unit] = bind(unit, gatherer.next());
    compute([&](const Pass::Input& input) {
      const at::AutoGradMode grad_mode(!options_.activation_checkpointing);
      const at::Tensor output = decoder_.block(weights[unit], input.batch, hidden);
      activations[unit] = {hidden, output.requires_grad() ? output : at::Tensor()};
      hidden = output.detach().requires_grad_();
    });
    if (!stays_for_backward(unit)) weights[unit] = {};
    pass.on_progress();
  }

  GradientReducer reducer(mesh_,
                          options_.reduce_dtype == ReduceDtype::kFp32 ? at::kFloat : at::kBFloat16,
                          pass.is_last);
  const std::vector<at::Tensor> root_grads = begin_gradient(reducer, units_[0], root);
  compute([&](const Pass::Input& input) {
    loss(decoder_.logprobs(root, input.batch, hidden, input.targets)).backward();
  });
  for (size_t unit = units_.size() - 1; unit > 0; --unit) {
    pass.on_progress();
    if (!stays_for_backward(unit)) weights[unit] = bind(unit, gatherer.next());
    const std::vector<at::Tensor> grads = begin_gradient(reducer, units_[unit], weights[unit]);
    compute([&](const Pass::Input& input) {
      auto [block_input, output] = std::exchange(activations[unit], {});
      if (!output.defined()) output = decoder_.block(weights[unit], input.batch, block_input);
      output.backward(hidden.grad());
      hidden = block_input;
    });
    weights[unit] = {};
    reducer.end(units_[unit], grads);
  }
  compute(
      [&](const Pass::Input& input) { Decoder::embed_backward(root, input.batch, hidden.grad()); });
  reducer.end(units_[0], root_grads);
  reducer.finish();
}

}  // namespace cohort::learner
