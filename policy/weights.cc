#include "policy/weights.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>

#include <ranges>

namespace cohort::policy {
namespace {

Weight& weight_in(Linear& linear, const Role& role) {
  if (!role.is_factor()) return role.use == Use::kBias ? linear.bias : linear.weight;
  auto& [a, b, first_outputs, scale, joined_a, joined_b] = linear.adapter;
  const auto part = std::ranges::find(first_outputs, role.first_output) - first_outputs.begin();
  return role.use == Use::kFactorA ? a[part] : b[part];
}

at::Tensor shape_only(at::IntArrayRef shape, at::ScalarType dtype) {
  return at::empty(shape, at::device(at::kMeta).dtype(dtype));
}

/// Where one B lies in the joined B, or in its gradient.
at::Tensor part_of(const at::Tensor& joined, const Adapter& adapter, size_t part) {
  if (joined.dim() == 3) return joined.permute({1, 2, 0});  // PEFT has the experts last
  const at::Tensor& b = adapter.b[part].value;
  return joined.narrow(0, adapter.first_outputs[part], b.size(0))
      .narrow(1, static_cast<int64_t>(part) * b.size(1), b.size(1));
}

}  // namespace

UnitWeights::UnitWeights(UnitLayout layout, Quantization quantization,
                         std::shared_ptr<const Ops> ops)
    : layout_(std::make_shared<UnitLayout>(std::move(layout))),
      quantization_(quantization),
      ops_(std::move(ops)) {
  for (const BufferLayout& buffer : layout_->buffers) {
    for (const Parameter& parameter : buffer.parameters) {
      const auto& [module, use, first_output, scale] = parameter.role;
      Linear& linear = all_.try_emplace(module, Linear{module}).first->second;
      if (use == Use::kProjection) linear.format = ops_->block_operands();
      if (use != Use::kFactorA) continue;
      linear.adapter.scale = scale;
      linear.adapter.a.emplace_back();
      linear.adapter.b.emplace_back();
      linear.adapter.first_outputs.push_back(first_output);
    }
  }
}

void UnitWeights::for_each_stack(
    std::span<const at::Tensor> buffers,
    const std::function<void(const Parameter&, Weight&, size_t buffer)>& body) {
  if (buffers.size() != layout_->buffers.size())
    throw std::runtime_error("The weights fit another model.");
  for (size_t buffer = 0; buffer < buffers.size(); ++buffer) {
    if (!buffers[buffer].defined()) continue;
    std::vector<Parameter> stacks;
    for (const Parameter& parameter : layout_->buffers[buffer].parameters) {
      if (parameter.role.first_output > 0 && !parameter.role.is_factor()) {
        stacks.back().shape[0] += parameter.shape[0];
      } else {
        stacks.push_back(parameter);
      }
    }
    for (const Parameter& stack : stacks)
      body(stack, weight_in(all_.at(stack.role.module), stack.role), buffer);
  }
}

void UnitWeights::bind(std::span<const at::Tensor> buffers) {
  std::vector<at::Tensor> widened(buffers.size());
  for_each_stack(buffers, [&](const Parameter& stack, Weight& weight, size_t buffer) {
    at::Tensor& values = widened[buffer];
    if (!values.defined())
      values = buffers[buffer].to(layout_->buffers[buffer].dtype(ops_->precision()));
    if (stack.is_in_blocks) {
      weight = {.value = shape_only(stack.shape, ops_->dtype()),
                .blocks = stack.view(values),
                .quantization = quantization_};
    } else {
      weight = {stack.adds_one ? stack.view(values).add(1) : stack.view(values)};
    }
  });
  for (Linear& linear : std::views::values(all_)) {
    Adapter& adapter = linear.adapter;
    if (adapter.b.empty()) continue;
    std::vector<at::Tensor> all_a(adapter.a.size());
    std::ranges::transform(adapter.a, all_a.begin(), &Weight::value);
    const at::Tensor a = at::cat(all_a);
    std::vector<int64_t> shape = linear.weight.value.sizes().vec();
    shape.back() = a.size(-2);
    const at::Tensor b = a.new_zeros(shape);
    for (size_t part = 0; part < adapter.b.size(); ++part)
      part_of(b, adapter, part).copy_(adapter.b[part].value.mul(adapter.scale));
    adapter.joined_a = {.value = a, .packed = ops_->pack(a, OperandFormat::kPlain)};
    adapter.joined_b = {.value = b, .packed = ops_->pack(b, OperandFormat::kPlain)};
  }
}

void UnitWeights::bind_for_sampling(std::span<const at::Tensor> buffers) {
  bind(buffers);
  for_each_stack(buffers, [&](const Parameter& stack, Weight& weight, size_t buffer) {
    const Use use = stack.role.use;
    if (layout_->buffers[buffer].kind != ParameterKind::kMatrix || use == Use::kTable) return;
    weight.packed = ops_->pack(weight.value, linear(stack.role.module).format);
    if (weight.packed.defined() && use != Use::kTiedTable)
      weight.value = shape_only(stack.shape, ops_->dtype());
  });
}

void UnitWeights::bind_gradients(std::span<const at::Tensor> grads) {
  for_each_stack(grads, [&](const Parameter& stack, Weight& weight, size_t buffer) {
    weight.grad = stack.view(grads[buffer]);
  });
}

void UnitWeights::differentiate(const std::function<void()>& backward) {
  for (Linear& linear : std::views::values(all_)) {
    Weight& joined = linear.adapter.joined_b;
    if (joined.value.defined())
      joined.grad = joined.value.new_zeros(joined.value.sizes(), at::kFloat);
  }
  backward();
  for (const Linear& linear : std::views::values(all_)) {
    const Adapter& adapter = linear.adapter;
    // ATen's add(alpha) fuses the multiply for only some elements, which threads would change.
    for (size_t part = 0; part < adapter.b.size(); ++part)
      adapter.b[part].grad.add_(part_of(adapter.joined_b.grad, adapter, part).mul(adapter.scale));
  }
}

std::vector<Weight*> UnitWeights::weights() {
  std::vector<Weight*> all;
  for (auto& [module, weight, bias, adapter, format] : std::views::values(all_)) {
    all.insert(all.end(), {&weight, &bias, &adapter.joined_a, &adapter.joined_b});
    for (size_t part = 0; part < adapter.a.size(); ++part)
      all.insert(all.end(), {&adapter.a[part], &adapter.b[part]});
  }
  return all;
}

void UnitWeights::release() {
  for (Weight* weight : weights()) *weight = {};
}

void UnitWeights::overwrite(UnitWeights& newer) {
  const std::vector<Weight*> own = weights();
  const std::vector<Weight*> given = newer.weights();
  for (size_t i = 0; i < own.size(); ++i) {
    for (const auto field : {&Weight::value, &Weight::packed}) {
      if (const at::Tensor& tensor = own[i]->*field; tensor.defined())
        tensor.copy_(given[i]->*field);  // which is free for a view of the same memory
    }
  }
}

}  // namespace cohort::policy
