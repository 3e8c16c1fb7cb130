// A block's routed experts. The tokens are sorted by expert, so that each expert's weights take one
// matmul with just its tokens. The groups' sizes stay on the device.
#include <ATen/ops/arange.h>

#include "policy/block/block.h"
#include "policy/ops/autograd.h"

namespace cohort::policy {
namespace {

/// Has every expert compute every token, and picks the outputs of the chosen ones. These shapes
/// do not depend on the choices, so a CUDA graph can hold them. A decoding pass is bound by reading
/// the weights, most of which it needs anyway.
at::Tensor apply_all_experts(const Block& block, const at::Tensor& normed,
                             const ExpertChoices& choices) {
  const at::Tensor& gate_up = block.weights[block.config.modules.experts_gate_up].value;
  const at::Tensor& down = block.weights[block.config.modules.experts_down].value;
  const int64_t tokens = normed.size(0);
  const at::Tensor inner =
      block.ops.glu(normed.mm(gate_up.flatten(0, 1).t()).view({-1, gate_up.size(1)}),
                    block.config.mlp.activation);
  const at::Tensor by_expert = inner.unflatten(0, {tokens, -1}).transpose(0, 1).bmm(down.mT());
  const at::Tensor places =
      at::arange(tokens, choices.experts.options()).unsqueeze(1).add(choices.experts, tokens);
  return block.ops.sum_rows(by_expert.flatten(0, 1), places, choices.shares);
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
  at::Tensor logits =
      ops.linear(normed, weights[config.modules.router], kNoWeight, OperandFormat::kPlain);
  const std::optional<Balance>& balance = batch.balance;
  if (balance && balance->gradient.defined()) logits = with_balancing(*balance, logits);
  const ExpertChoices choices = choose(*this, logits, all);
  const auto& [chosen, shares] = choices;
  if (balance && balance->loads.defined()) add_loads(*balance, logits, chosen);
  stream.experts.push_back(chosen);
  if (batch.mode == Mode::kDecoding && ops.waits_for_groups(down.weight))
    return apply_all_experts(*this, normed, choices);

  const Routing routing = ops.route(chosen, all.count);
  const at::Tensor& places = routing.places;
  const at::Tensor rows = with_backward(
      normed.detach().index_select(0, routing.tokens), {normed},
      [&own = ops, places](const at::Tensor& grad) -> Grads {
        return {own.sum_rows(grad, places, places.new_ones(places.sizes(), at::kFloat))};
      });

  const at::Tensor inner =
      ops.glu(costly.grouped_linear(gate_up, rows, chosen, routing), config.mlp.activation);
  return ops.sum_rows(costly.grouped_linear(down, inner, chosen, routing), places, shares);
}

}  // namespace cohort::policy
