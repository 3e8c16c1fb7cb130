#include "learner/model.h"

#include <ATen/core/grad_mode.h>

#include <numeric>

namespace cohort::learner {
namespace {

using policy::Decoder;
using policy::UnitWeights;

/// One block's graph, cut off from its neighbours'.
struct Activation {
  at::Tensor input;
  at::Tensor output;  // undefined with activation checkpointing
};

std::deque<size_t> first_to_last(size_t units) {
  std::deque<size_t> order(units);
  std::iota(order.begin(), order.end(), 0);
  return order;
}

std::vector<at::Tensor> begin_gradient(const Reductions& reductions, const Unit& unit,
                                       UnitWeights& weights) {
  std::vector<at::Tensor> grads = reductions.begin(unit);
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

Gathers Model::gather_in_order(Gathers::Buffers which) const {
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

bool Model::stays_for_backward(size_t unit) const {
  const bool is_needed_next = unit == 0 || unit + 1 == units_.size();
  return is_needed_next || options_.sharding == Sharding::kShardGradOp;
}

std::deque<size_t> Model::training_order() const {
  std::deque<size_t> order = first_to_last(units_.size());
  for (size_t unit = units_.size() - 1; unit > 0; --unit) {
    if (!stays_for_backward(unit)) order.push_back(unit);
  }
  return order;
}

at::Tensor Model::logprobs(const Pass& pass) const {
  const at::NoGradGuard no_grad;
  Gathers gathers = gather_in_order();
  const UnitWeights root = bind(0, gathers.next());
  at::Tensor hidden;
  pass.compute([&](const Pass::Input& input) { hidden = Decoder::embed(root, input.batch); });
  for (size_t unit = 1; unit < units_.size(); ++unit) {
    const UnitWeights block = bind(unit, gathers.next());
    pass.compute(
        [&](const Pass::Input& input) { hidden = decoder_.block(block, input.batch, hidden); });
    pass.pulse();
  }
  at::Tensor logprobs;
  pass.compute([&](const Pass::Input& input) {
    logprobs = decoder_.logprobs(root, input.batch, hidden, input.targets);
  });
  return logprobs;
}

void Model::accumulate_gradient(const Pass& pass,
                                const std::function<at::Tensor(const at::Tensor&)>& loss) const {
  Gathers gathers(units_, mesh_.shards, training_order());
  std::vector<UnitWeights> weights(units_.size());  // graphs refer to these places
  std::vector<Activation> activations(units_.size());
  at::Tensor hidden;
  const auto compute = [&](const std::function<void(const Pass::Input&)>& work) {
    pass.compute(work);
    if (pass.failure) activations.clear();  // the collective calls may need their memory
  };

  UnitWeights& root = weights[0] = bind(0, gathers.next());
  compute([&](const Pass::Input& input) {
    hidden = Decoder::embed(root, input.batch).requires_grad_();
  });
  for (size_t unit = 1; unit < units_.size(); ++unit) {
    weights[unit] = bind(unit, gathers.next());
    compute([&](const Pass::Input& input) {
      const at::AutoGradMode recording(!options_.activation_checkpointing);
      const at::Tensor output = decoder_.block(weights[unit], input.batch, hidden);
      activations[unit] = {hidden, output.requires_grad() ? output : at::Tensor()};
      hidden = output.detach().requires_grad_();
    });
    if (!stays_for_backward(unit)) weights[unit] = {};
    pass.pulse();
  }

  Reductions reductions(mesh_,
                        options_.reduce_dtype == ReduceDtype::kFp32 ? at::kFloat : at::kBFloat16,
                        pass.is_last);
  const std::vector<at::Tensor> root_grads = begin_gradient(reductions, units_[0], root);
  compute([&](const Pass::Input& input) {
    loss(decoder_.logprobs(root, input.batch, hidden, input.targets)).backward();
  });
  for (size_t unit = units_.size() - 1; unit > 0; --unit) {
    pass.pulse();
    if (!stays_for_backward(unit)) weights[unit] = bind(unit, gathers.next());
    const std::vector<at::Tensor> grads = begin_gradient(reductions, units_[unit], weights[unit]);
    compute([&](const Pass::Input& input) {
      auto [block_input, output] = std::exchange(activations[unit], {});
      if (!output.defined()) output = decoder_.block(weights[unit], input.batch, block_input);
      output.backward(hidden.grad());
      hidden = block_input;
    });
    weights[unit] = {};
    reductions.end(units_[unit], grads);
  }
  compute(
      [&](const Pass::Input& input) { Decoder::embed_backward(root, input.batch, hidden.grad()); });
  reductions.end(units_[0], root_grads);
  reductions.finish();
}

}  // namespace cohort::learner
