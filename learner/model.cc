#include "learner/model.h"

#include <ATen/core/grad_mode.h>

#include <numeric>
#include <ranges>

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

}  // namespace

Model::Model(Decoder decoder, std::vector<Unit> units, comm::Mesh mesh, Options options)
    : decoder_(std::move(decoder)),
      units_(std::move(units)),
      mesh_(std::move(mesh)),
      options_(std::move(options)),
      weights_(decoder_.make_weights()) {}

UnitGatherer Model::gather_in_order(UnitGatherer::Buffers which) const {
  return {units_, mesh_.shards, first_to_last(units_.size()), which};
}

// Whether a block stays gathered between the forward and the backward pass. The last one always
// does, like the root, since the backward pass begins with them.
bool Model::stays_for_backward(const UnitWeights& block) const {
  return block.layer() + 1 == weights_.blocks().size() ||
         options_.sharding == Sharding::kShardGradOp;
}

// The order of accumulate_gradient()'s all-gathers: every unit, then the freed ones in reverse.
std::deque<size_t> Model::training_order() const {
  std::deque<size_t> order = first_to_last(units_.size());
  for (const UnitWeights& block : std::views::reverse(weights_.blocks())) {
    if (!stays_for_backward(block)) order.push_back(block.layout().index);
  }
  return order;
}

Stream Model::embed(const UnitWeights& root, const PassInput& input,
                    std::optional<HeldPrompt>& held) const {
  if (input.prompt_to_hold) held.emplace(decoder_, root, *input.prompt_to_hold);
  return decoder_.embed(root, input.batch);
}

Stream Model::block(const UnitWeights& weights, const PassInput& input, const Stream& stream,
                    std::optional<HeldPrompt>& held) const {
  return held ? held->block(weights, input.batch, stream)
              : decoder_.block(weights, input.batch, stream);
}

at::Tensor Model::loss_logprobs(const UnitWeights& root, const PassInput& input,
                                const Stream& stream) const {
  return decoder_.logprobs(root, input.batch, stream.hidden, input.targets, input.known)
      .index_select(0, input.predictions);
}

at::Tensor Model::loss_entropies(const UnitWeights& root, const PassInput& input,
                                 const Stream& stream) const {
  return decoder_.entropies(root, input.batch, stream.hidden).index_select(0, input.predictions);
}

at::Tensor Model::logprobs(const Pass& pass, std::optional<HeldPrompt>& held) const {
  return forward(pass, held, &Model::loss_logprobs);
}

at::Tensor Model::survey(const Pass& pass, std::optional<HeldPrompt>& held) const {
  return forward(pass, held, pass.with_entropies ? &Model::loss_entropies : nullptr);
}

at::Tensor Model::forward(const Pass& pass, std::optional<HeldPrompt>& held, Head head) const {
  const at::NoGradGuard no_grad;
  UnitGatherer gatherer = gather_in_order();
  UnitWeights root = weights_.root();
  root.bind(gatherer.next());
  Stream stream;
  pass.compute([&](const PassInput& input) { stream = embed(root, input, held); });
  for (UnitWeights weights : weights_.blocks()) {  // each copy frees its unit again
    weights.bind(gatherer.next());
    pass.compute([&](const PassInput& input) { stream = block(weights, input, stream, held); });
    pass.on_progress();
  }
  at::Tensor values;
  if (head != nullptr)
    pass.compute([&](const PassInput& input) { values = (this->*head)(root, input, stream); });
  if (!pass.keeps_prompt()) held.reset();
  return values;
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
  std::vector<Activation> activations(weights_.blocks().size());
  Stream stream;
  const auto compute = [&](const std::function<void(const PassInput&)>& work) {
    pass.compute(work);
    if (!pass.failure) return;
    activations.clear();  // the collective calls may need their memory
    held.reset();
  };

  UnitWeights& root = weights_.root();
  root.bind(gatherer.next());
  compute([&](const PassInput& input) { stream = cut(embed(root, input, held)); });
  for (UnitWeights& weights : weights_.blocks()) {
    weights.bind(gatherer.next());
    compute([&](const PassInput& input) {
      const at::AutoGradMode grad_mode(!options_.recomputes_blocks());
      const Stream output = block(weights, input, stream, held);
      activations[weights.layer()] = {stream, output.hidden.requires_grad() ? output : Stream()};
      stream = cut(output);
    });
    if (!stays_for_backward(weights)) weights.release();
    pass.on_progress();
  }

  GradientReducer reducer(mesh_,
                          options_.reduce_dtype == ReduceDtype::kFp32 ? at::kFloat : at::kBFloat16,
                          pass.is_last);
  const std::vector<at::Tensor> root_grads = reducer.begin(unit_of(root));
  root.bind_gradients(root_grads);
  compute([&](const PassInput& input) {
    const at::Tensor entropies =
        pass.with_entropies ? loss_entropies(root, input, stream) : at::Tensor();
    loss(loss_logprobs(root, input, stream), entropies).backward();
  });
  for (UnitWeights& weights : std::views::reverse(weights_.blocks())) {
    pass.on_progress();
    if (!stays_for_backward(weights)) weights.bind(gatherer.next());
    const std::vector<at::Tensor> grads = reducer.begin(unit_of(weights));
    weights.bind_gradients(grads);
    compute([&](const PassInput& input) {
      auto [block_input, output] = std::exchange(activations[weights.layer()], {});
      if (!output.hidden.defined()) output = block(weights, input, block_input, held);
      Roots roots;
      roots.add(output, std::exchange(stream, block_input));
      weights.differentiate([&] {
        roots.backward();
        if (held && !input.keeps_prompt) held->block_backward(weights);
      });
    });
    weights.release();
    reducer.end(unit_of(weights), grads);
  }
  compute([&](const PassInput& input) {
    decoder_.embed_backward(root, input.batch, stream);
    if (held && !input.keeps_prompt) held->embed_backward(root);
  });
  if (!pass.keeps_prompt()) held.reset();
  root.release();
  reducer.end(unit_of(root), root_grads);
  reducer.finish();
}

}  // namespace cohort::learner
