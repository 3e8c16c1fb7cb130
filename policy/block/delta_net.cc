// A block's Gated DeltaNet, from its normed input to the input of its output projection.
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/zeros_like.h>

#include "policy/block/block.h"
#include "policy/ops/autograd.h"

namespace cohort::policy {
namespace {

/// Convolves the queries, keys and values with those before them, and updates the tails.
at::Tensor convolve_in(const Block& block, const at::Tensor& inputs) {
  const Neighbours& neighbours = block.neighbours;
  const Recurrences& recurrences = block.batch.recurrences;
  const Memory* earlier =
      neighbours.cache.empty() ? neighbours.held : &neighbours.cache[block.layer];
  std::vector<at::Tensor> table = {inputs.new_zeros({1, inputs.size(1)})};
  if (earlier != nullptr)
    table.push_back(earlier->front().index_select(0, recurrences.read).flatten(0, 1));
  table.push_back(inputs);
  const at::Tensor rows = at::cat(table);
  const auto tails = [&] {
    return rows.index_select(0, recurrences.tails.flatten())
        .unflatten(0, recurrences.tails.sizes());
  };
  if (!neighbours.cache.empty())
    neighbours.cache[block.layer].front().index_copy_(0, recurrences.written, tails());
  if (neighbours.kept != nullptr) neighbours.kept->front() = tails();
  return block.ops.convolve(rows, recurrences.taps, block.weights[WeightRole::kConvolution]);
}

/// The delta rule in training. It keeps one state for each prompt, whose completions begin with it
/// and sum their gradients into it.
at::Tensor train_delta_rule(const Block& block, const DeltaRule& inputs,
                            const DeltaNetConfig& net) {
  const Recurrences& recurrences = block.batch.recurrences;
  const DeltaRule x{plain(inputs.qkv), plain(inputs.gates), plain(inputs.rates), inputs.key_heads};
  const at::Tensor states =
      x.gates.new_zeros({recurrences.states, net.value_heads, net.key_dim, net.value_dim});
  std::vector<at::Tensor> sources = {inputs.qkv, inputs.gates, inputs.rates};
  const bool has_held = block.neighbours.held != nullptr;
  if (has_held)
    states.slice(0, 0, 1).copy_(sources.emplace_back(block.neighbours.held->back()).detach());

  const auto kept_grad = std::make_shared<at::Tensor>();
  at::Tensor output = with_backward(block.ops.delta_rule(x, recurrences, states), sources,
                                    [=, &ops = block.ops](const at::Tensor& grad) {
                                      const at::Tensor state_grads = at::zeros_like(states);
                                      if (kept_grad->defined())
                                        state_grads.slice(0, 1).copy_(*kept_grad);
                                      const DeltaRule own = ops.delta_rule_backward(
                                          x, recurrences, states, grad, state_grads);
                                      Grads grads = {own.qkv, own.gates, own.rates};
                                      if (has_held) grads.push_back(state_grads.slice(0, 0, 1));
                                      return grads;
                                    });
  if (Memory* kept = block.neighbours.kept) {
    // It is made to depend on the output, so that its gradient is there before the output's is
    // used.
    kept->back() =
        with_backward(states.slice(0, 1).clone(), {output}, [kept_grad](const at::Tensor& grad) {
          *kept_grad = grad;
          return Grads(1);
        });
  }
  return output;
}

}  // namespace

at::Tensor Block::delta_net(const at::Tensor& normed, const DeltaNetConfig& net) const {
  using enum WeightRole;
  const auto parts = project(plan.stacks.qkv, normed)
                         .split_with_sizes({net.channels(), net.values(), 2 * net.value_heads}, 1);
  const at::Tensor gate_bias =
      at::constant_pad_nd(tracked(weights[kStepBias], normed), {net.value_heads, 0});
  const DeltaRule inputs{convolve_in(*this, parts[0]), parts[2].add(gate_bias).contiguous(),
                         tracked(weights[kLogRate], normed).exp(), net.key_heads};
  const at::Tensor output =
      neighbours.cache.empty()
          ? train_delta_rule(*this, inputs, net)
          : ops.delta_rule(inputs, batch.recurrences, neighbours.cache[layer].back());
  return gated(norm(output, kRecurrenceNorm).flatten(1), parts[1], Activation::kSilu);
}

}  // namespace cohort::policy
