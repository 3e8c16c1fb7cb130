// A block's Gated DeltaNet, from its normed input to the input of its output projection.
#include <ATen/ops/zeros_like.h>

#include "policy/block/block.h"
#include "policy/ops/autograd.h"
#include "policy/ops/delta_net.h"

namespace cohort::policy {
namespace {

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
  const at::Tensor projected = project(plan.stacks.qkv, normed);
  const DeltaNetWeights own{weights[kConvolution],    weights[kLogRate],  weights[kStepBias],
                            weights[kRecurrenceNorm], model.rms_norm_eps, net.key_heads};
  if (!neighbours.cache.empty()) {
    const auto& [tails, matrices] = neighbours.cache[layer];
    return ops.cached_delta_net(projected, own, batch.recurrences, {tails, matrices});
  }
  const AroundDeltaRule around(
      ops, projected, own, batch.recurrences,
      neighbours.held != nullptr ? neighbours.held->front() : at::Tensor());
  if (neighbours.kept != nullptr) neighbours.kept->front() = around.new_tails();
  return around.finish(train_delta_rule(*this, around.inputs(), net));
}

}  // namespace cohort::policy
