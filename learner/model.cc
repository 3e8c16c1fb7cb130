#include "learner/model.h"

#include <ATen/core/grad_mode.h>

#include <numeric>

#include "learner/graph_cuts.h"

namespace cohort::learner {
namespace {

using policy::Decoder;
using policy::Stream;
using policy::UnitWeights;

/// The two ends of one block's autograd graph, which is detached from those of its neighbours.
struct Activation {
  Stream input;
  Stream output;  // empty with activation checkpointing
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

Model::Model(Decoder decoder, std::vector<Unit> units, comm::Mesh mesh, Options options)
    : decoder_(std::move(decoder)),
      units_(std::move(units)),
      mesh_(std::move(mesh)),
      options_(std::move(options)),
      weights_(units_.size()) {}

UnitGatherer Model::gather_in_order(UnitGatherer::Buffers which) const {
  return {units_, mesh_.shards, first_to_last(units_.size()), which};
}

UnitWeights Model::bind(size_t unit, const std::vector<at::Tensor>& values) const {
  UnitWeights weights;
  for (size_t i = 0; i < values.size(); ++i) {
    const policy::BufferLayout& layout = units_[unit][i].layout;
    weights.bind(layout, values[i].to(layout.dtype(decoder_.ops().precision())));
  }
  if (unit > 0) decoder_.fuse_adapters(unit - 1, weights);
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

Stream Model::embed(const UnitWeights& root, const PassInput& input,
                    std::optional<HeldPrompt>& held) const {
  if (input.prompt_to_hold) held.emplace(decoder_, root, *input.prompt_to_hold);
  return decoder_.embed(root, input.batch);
}

Stream Model::block(size_t unit, const UnitWeights& weights, const PassInput& input,
                    const Stream& stream, std::optional<HeldPrompt>& held) const {
  return held ? held->block(unit - 1, weights, input.batch, stream)
              : decoder_.block(unit - 1, weights, input.batch, stream);
}

at::Tensor Model::loss_logprobs(const UnitWeights& root, const PassInput& input,
                                const Stream& stream) const {
  return decoder_.logprobs(root, input.batch, stream.hidden, input.targets, input.known)
      .index_select(0, input.predictions);
}

at::Tensor Model::logprobs(const Pass& pass, std::optional<HeldPrompt>& held) const {
  const at::NoGradGuard no_grad;
  UnitGatherer gatherer = gather_in_order();
  const UnitWeights root = bind(0, gatherer.next());
  Stream stream;
  pass.compute([&](const PassInput& input) { stream = embed(root, input, held); });
  for (size_t unit = 1; unit < units_.size(); ++unit) {
    const UnitWeights weights = bind(unit, gatherer.next());
    pass.compute(
        [&](const PassInput& input) { stream = block(unit, weights, input, stream, held); });
    pass.on_progress();
  }
  at::Tensor logprobs;
  pass.compute([&](const PassInput& input) { logprobs = loss_logprobs(root, input, stream); });
  if (!pass.keeps_prompt()) held.reset();
  return logprobs;
}

// The forward loop gathers a block's weights, runs the block and frees them, while the next block's
// all-gather is in flight. Each output is detached, so every block has an autograd graph of its own
// and the backward pass can be driven one block at a time.
//
// The loss's backward() covers only the LM head and the final norm, and leaves the gradient of the
// last block's output in the stream's leaves. The backward loop then gathers each block again,
// recomputes it if activations are checkpointed, and backpropagates that to the block's input. The
// ops add the weights' gradients to unsharded buffers, whose reduce-scatter overlaps the next
// block's backward pass. The root is reduced last, since the embedding's gradient comes last.
//
// A held prompt goes through the forward loop of its first pass, and through the backward loop of
// its last, so it needs no collective call of its own. Only the work inside compute() is skipped by
// a rank that has no tokens or has failed, so every rank makes the same collective calls.
void Model::accumulate_gradient(const Pass& pass, std::optional<HeldPrompt>& held,
                                const Loss& loss) {
  UnitGatherer gatherer(units_, mesh_.shards, training_order());
  std::vector<Activation> activations(units_.size());
  Stream stream;
  const auto compute = [&](const std::function<void(const PassInput&)>& work) {
    pass.compute(work);
    if (!pass.failure) return;
    activations.clear();  // the collective calls may need their memory
    held.reset();
  };

  UnitWeights& root = weights_[0] = bind(0, gatherer.next());
  compute([&](const PassInput& input) { stream = cut(embed(root, input, held)); });
  for (size_t unit = 1; unit < units_.size(); ++unit) {
    weights_[unit] = bind(unit, gatherer.next());
    compute([&](const PassInput& input) {
      const at::AutoGradMode grad_mode(!options_.activation_checkpointing);
      const Stream output = block(unit, weights_[unit], input, stream, held);
      activations[unit] = {stream, output.hidden.requires_grad() ? output : Stream()};
      stream = cut(output);
    });
    if (!stays_for_backward(unit)) weights_[unit] = {};
    pass.on_progress();
  }

  GradientReducer reducer(mesh_,
                          options_.reduce_dtype == ReduceDtype::kFp32 ? at::kFloat : at::kBFloat16,
                          pass.is_last);
  const std::vector<at::Tensor> root_grads = begin_gradient(reducer, units_[0], root);
  compute([&](const PassInput& input) {
    const at::Tensor entropies = options_.grpo.entropy_coef != 0
                                     ? decoder_.entropies(root, input.batch, stream.hidden)
                                           .index_select(0, input.predictions)
                                     : at::Tensor();
    loss(loss_logprobs(root, input, stream), entropies).backward();
  });
  for (size_t unit = units_.size() - 1; unit > 0; --unit) {
    pass.on_progress();
    UnitWeights& weights = weights_[unit];
    if (!stays_for_backward(unit)) weights = bind(unit, gatherer.next());
    const std::vector<at::Tensor> grads = begin_gradient(reducer, units_[unit], weights);
    compute([&](const PassInput& input) {
      auto [block_input, output] = std::exchange(activations[unit], {});
      if (!output.hidden.defined()) output = block(unit, weights, input, block_input, held);
      Roots roots;
      roots.add(output, std::exchange(stream, block_input));
      decoder_.differentiate_adapters(unit - 1, weights, [&] {
        roots.backward();
        if (held && !input.keeps_prompt) held->block_backward(unit - 1, weights);
      });
    });
    weights = {};
    reducer.end(units_[unit], grads);
  }
  compute([&](const PassInput& input) {
    decoder_.embed_backward(root, input.batch, stream);
    if (held && !input.keeps_prompt) held->embed_backward(root);
  });
  if (!pass.keeps_prompt()) held.reset();
  root = {};
  reducer.end(units_[0], root_grads);
  reducer.finish();
}

}  // namespace cohort::learner
