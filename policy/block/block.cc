#include "policy/block/block.h"

#include <ATen/ops/cat.h>

namespace cohort::policy {

using enum WeightRole;

void Block::run(Stream& stream) const {
  const BlockStacks& stacks = plan.stacks;
  const auto end_branch = [&](const at::Tensor& output, WeightRole output_norm) {
    return scaled(norm(output, output_norm), config.branch_scale);
  };
  const auto add_and_norm = [&](const at::Tensor& update, WeightRole role) -> NormedSum {
    if (weights[role].value.defined())
      return ops.add_and_norm(stream.hidden, update, weights[role], model.rms_norm_eps);
    const at::Tensor sum = stream.hidden.add(update);
    return {sum, norm(sum, role)};
  };

  const at::Tensor input = norm(stream.hidden, kAttentionNorm);
  const at::Tensor mixed =
      config.delta_net ? delta_net(input, *config.delta_net) : attention(input, stream);
  if (neighbours.ends_when_kept) return;
  const auto [sum, normed] = add_and_norm(
      end_branch(project(stacks.output, mixed, weights[kOutputBias]), kAttentionOutputNorm),
      kMlpNorm);
  at::Tensor hidden = sum.add(end_branch(mlp(normed, stream), kMlpOutputNorm));

  if (!stream.layer_inputs.empty()) {
    const at::Tensor gate = project(stacks.layer_input_gate, hidden.to(ops.dtype()));
    const at::Tensor inner = gated(stream.layer_inputs[layer], gate, config.mlp.activation);
    hidden = hidden.add(end_branch(project(stacks.layer_input_output, inner), kLayerInputNorm));
  }
  const at::Tensor& scale = weights[kOutputScale].value;
  stream.hidden = scale.defined() ? hidden.mul(scale) : hidden;
}

at::Tensor Block::mlp(const at::Tensor& normed, Stream& stream) const {
  const BlockStacks& stacks = plan.stacks;
  const auto dense = [&] {
    const at::Tensor inner =
        ops.glu(project(stacks.gate_up, normed, weights[kGateUpBias]), config.mlp.activation);
    return project(stacks.down, inner, weights[kDownBias]);
  };
  if (!config.experts) return dense();
  at::Tensor routed = experts(normed, *config.experts, stream);
  if (config.mlp.size == 0) return routed;
  const at::Tensor gate = project(stacks.shared_expert_gate, normed).expand_as(routed);
  return routed.add(gated(dense(), gate, Activation::kSigmoid));
}

at::Tensor Block::norm(const at::Tensor& input, WeightRole role) const {
  if (!weights[role].value.defined()) return input.to(ops.dtype());
  return ops.rms_norm(input, weights[role], model.rms_norm_eps);
}

// ATen's own activations round an element by its place in the tensor.
at::Tensor Block::gated(const at::Tensor& input, const at::Tensor& gate,
                        Activation activation) const {
  return ops.glu(at::cat({gate, input}, 1), activation);
}

at::Tensor Block::linear(WeightRole role, const at::Tensor& input, const Weight& bias) const {
  const Weight& weight = weights[role];
  const OperandFormat operands = ops.block_operands();
  const auto& reuse = batch.reuse;
  if (!reuse) return ops.linear(input, weight, bias, operands);
  const auto compute = [&] { return ops.linear(reuse->missing(input), weight, bias, operands); };
  return ops.as_linear(reuse->output({layer, role}, compute), input, weight, bias, operands);
}

at::Tensor Block::project(const Stack& stack, const at::Tensor& input, const Weight& bias) const {
  at::Tensor output = linear(stack.weight, input, bias);
  const auto fused = [&](LoraFactor factor) -> const Weight& {
    return weights[fused_factor_role(stack.first_projection, factor)];
  };
  if (!fused(LoraFactor::kA).value.defined()) return output;
  const auto times = [&](const Weight& a) {
    return ops.linear(input, a, kNoWeight, OperandFormat::kPlain);
  };
  if (!neighbours.cache.empty())
    return ops.add_linear(output, times(fused(LoraFactor::kA)), fused(LoraFactor::kB));

  // Training takes each A alone, so that the input's gradient is rounded as in PEFT.
  std::vector<at::Tensor> reduced;
  for (size_t part = 0; part < stack.projections.size(); ++part) {
    const Weight& a = weights[factor_role(stack.first_projection + part, LoraFactor::kA)];
    if (a.value.defined()) reduced.push_back(times(a));
  }
  return ops.add_linear(output, at::cat(reduced, 1), fused(LoraFactor::kB));
}

at::Tensor scaled(const at::Tensor& values, double factor) {
  return factor == 1 ? values : values.to(at::kFloat).mul(factor);
}

}  // namespace cohort::policy
