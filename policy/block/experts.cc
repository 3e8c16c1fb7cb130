// A block's routed experts. The tokens are sorted by expert, so that each expert's weights take one
// matmul with just its tokens. The groups' sizes stay on the device.
#include <ATen/ops/arange.h>

#include "policy/block/block.h"
#include "policy/ops/autograd.h"

namespace cohort::policy {
namespace {

/// Applies the experts' activation to rows of their first matrix's outputs.
at::Tensor activate(const Block& block, const ExpertsConfig& all, const at::Tensor& gate_up) {
  if (!all.clamped) return block.ops.glu(gate_up, block.config.mlp.activation);
  const auto [alpha, limit] = *all.clamped;
  const auto both = gate_up.unflatten(1, {-1, 2}).unbind(2);
  const at::Tensor up = both[1].clamp(-limit, limit).to(at::kFloat).add(1).div(alpha);
  return block.gated(up.to(gate_up.scalar_type()), both[0].clamp_max(limit).mul(alpha),
                     Activation::kSilu);
}

/// Applies one of the experts' matrices, with its bias and its adapter, to the routed rows.
at::Tensor project_routed(const Block& block, const Linear& linear, const at::Tensor& rows,
                          const at::Tensor& chosen, const Routing& routing) {
  at::Tensor output = block.costly.grouped_linear(linear, rows, chosen, routing);
  if (linear.bias.value.defined()) {
    const at::Tensor by_row = chosen.flatten().index_select(0, routing.order);
    output = output.add(tracked(linear.bias, rows).index_select(0, by_row)).to(rows.scalar_type());
  }
  const Adapter& adapter = linear.adapter;
  if (adapter.a.empty()) return output;
  const Weight& a = block.batch.mode == Mode::kTraining ? adapter.a[0] : adapter.joined_a;
  return output.add(block.ops.grouped_linear(block.ops.grouped_linear(rows, a, routing.ends),
                                             adapter.joined_b, routing.ends));
}

/// The same for all tokens with each expert, as [experts, tokens, inputs].
at::Tensor project_all(const Ops& ops, const Linear& linear, const at::Tensor& inputs) {
  at::Tensor output = inputs.bmm(ops.values_of(linear.weight).mT());
  if (linear.bias.value.defined()) output.add_(linear.bias.value.unsqueeze(1));
  if (const Adapter& adapter = linear.adapter; !adapter.a.empty())
    output.add_(inputs.bmm(adapter.joined_a.value.mT()).bmm(adapter.joined_b.value.mT()));
  return output;
}

bool waits_for_groups(const Ops& ops, const Linear& linear) {
  return ops.waits_for_groups(linear.weight) ||
         (!linear.adapter.a.empty() && ops.waits_for_groups(linear.adapter.joined_a));
}

/// Has every expert compute every token, and picks the outputs of the chosen ones. These shapes
/// do not depend on the choices, so a CUDA graph can hold them. A decoding pass is bound by reading
/// the weights, most of which it needs anyway.
at::Tensor apply_all_experts(const Block& block, const ExpertsConfig& all, const at::Tensor& normed,
                             const ExpertChoices& choices) {
  const auto project = [&](const std::string& module, const at::Tensor& inputs) {
    return project_all(block.ops, block.weights.linear(module), inputs).flatten(0, 1);
  };
  const BlockModules& modules = block.config.modules;
  const int64_t tokens = normed.size(0);
  const at::Tensor inner =
      activate(block, all, project(modules.experts_gate_up, normed.expand({all.count, -1, -1})));
  const at::Tensor places =
      at::arange(tokens, choices.experts.options()).unsqueeze(1).add(choices.experts, tokens);
  return block.ops.sum_rows(project(modules.experts_down, inner.unflatten(0, {-1, tokens})), places,
                            choices.shares);
}

void add_loads(const Balance& balance, const at::Tensor& logits, const at::Tensor& chosen) {
  const at::Tensor copies = balance.copies.to(at::kDouble);
  balance.loads[0].index_add_(0, chosen.flatten(), copies.expand_as(chosen).flatten());
  balance.loads[1].add_(logits.to(at::kFloat).softmax(1).mul(copies).sum(0));
}

/// Returns the logits, whose gradient will have that of the balancing loss added.
at::Tensor with_balancing(const Balance& balance, const at::Tensor& logits) {
  const auto backward = [balance, saved = logits.detach()](const at::Tensor& grad) -> Grads {
    const at::Tensor probabilities = saved.to(at::kFloat).softmax(1);
    const at::Tensor mean = probabilities.mul(balance.gradient).sum(1, /*keepdim=*/true);
    const at::Tensor own = probabilities.mul(balance.gradient.sub(mean)).mul(balance.copies);
    return {own.add(grad).to(grad.scalar_type())};
  };
  return with_backward(logits.detach(), {logits}, backward);
}

/// The experts that the sampler chose, if the batch has them.
ExpertChoices choose(const Block& block, const at::Tensor& logits, const ExpertsConfig& all) {
  const Batch& batch = block.batch;
  if (!batch.experts.defined())
    return block.ops.choose_experts(logits, all.active, all.renormalizes);
  at::Tensor chosen = batch.experts.narrow(1, block.plan.first_expert, all.active).to(at::kLong);
  if (batch.balance && batch.balance->unrouted.defined()) {
    const at::Tensor& rows = batch.balance->unrouted;
    const at::Tensor own = logits.detach().index_select(0, rows);
    chosen.index_copy_(0, rows,
                       block.ops.choose_experts(own, all.active, all.renormalizes).experts);
  }
  return with_shares(chosen, logits, all.renormalizes);
}

}  // namespace

at::Tensor Block::experts(const at::Tensor& normed, const ExpertsConfig& all,
                          Stream& stream) const {
  const Linear& gate_up = weights.linear(config.modules.experts_gate_up);
  const Linear& down = weights.linear(config.modules.experts_down);
  at::Tensor logits = project(config.modules.router, normed);
  const std::optional<Balance>& balance = batch.balance;
  if (balance && balance->gradient.defined()) logits = with_balancing(*balance, logits);
  const ExpertChoices choices = choose(*this, logits, all);
  const auto& [chosen, shares] = choices;
  if (balance && balance->loads.defined()) add_loads(*balance, logits, chosen);
  stream.experts.push_back(chosen);
  if (batch.mode == Mode::kDecoding &&
      (waits_for_groups(ops, gate_up) || waits_for_groups(ops, down)))
    return apply_all_experts(*this, all, normed, choices);

  const Routing routing = ops.route(chosen, all.count);
  const at::Tensor& places = routing.places;
  const at::Tensor rows = with_backward(
      normed.detach().index_select(0, routing.tokens), {normed},
      [&own = ops, places](const at::Tensor& grad) -> Grads {
        return {own.sum_rows(grad, places, places.new_ones(places.sizes(), at::kFloat))};
      });

  const at::Tensor inner =
      activate(*this, all, project_routed(*this, gate_up, rows, chosen, routing));
  return ops.sum_rows(project_routed(*this, down, inner, chosen, routing), places, shares);
}

}  // namespace cohort::policy
