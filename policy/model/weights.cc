#include "policy/model/weights.h"

#include <ATen/ops/empty.h>

#include <fmt/format.h>
#include <numeric>

namespace cohort::policy {
namespace {

UnitLayout empty_unit(const ModelConfig& config) {
  const bool base_trains = config.lora.rank == 0;
  return {{ParameterKind::kMatrix, base_trains},
          {ParameterKind::kVector, base_trains},
          {ParameterKind::kFactor, true}};
}

Parameter& add(UnitLayout& unit, std::string name, WeightRole role, std::vector<int64_t> shape) {
  const ParameterKind kind = role >= WeightRole::kFirstFactor ? ParameterKind::kFactor
                             : shape.size() == 2              ? ParameterKind::kMatrix
                                                              : ParameterKind::kVector;
  BufferLayout& buffer = unit[static_cast<size_t>(kind)];
  buffer.parameters.push_back({std::move(name), role, std::move(shape), buffer.size});
  buffer.size += buffer.parameters.back().size();
  return buffer.parameters.back();
}

/// Merges adjacent parameters of the same role, such as q, k and v, into one.
std::vector<Parameter> merged_by_role(const BufferLayout& layout) {
  std::vector<Parameter> stacks;
  for (const Parameter& parameter : layout.parameters) {
    if (!stacks.empty() && stacks.back().role == parameter.role) {
      stacks.back().shape[0] += parameter.shape[0];
    } else {
      stacks.push_back(parameter);
    }
  }
  return stacks;
}

void add_norm(UnitLayout& unit, const ModelConfig& config, const std::string& module,
              WeightRole role, int64_t size) {
  add(unit, module + ".weight", role, {size}).adds_one = config.norms_add_one;
}

void add_stack(UnitLayout& unit, const LoraConfig& lora, const Stack& stack, WeightRole bias_role,
               bool has_bias) {
  size_t number = stack.first_projection;
  for (const Projection& projection : stack.projections) {
    const auto& [module, outputs] = projection;
    add(unit, module + ".weight", stack.weight, {outputs, stack.inputs});
    if (has_bias) add(unit, module + ".bias", bias_role, {outputs});
    const auto add_factor = [&](LoraFactor which, int64_t rows, int64_t columns) {
      add(unit, factor_name(projection.module + ".weight", which), factor_role(number, which),
          {rows, columns});
    };
    if (lora.adapts(projection.name()) && std::ranges::count(lora.excluded, module) == 0) {
      add_factor(LoraFactor::kA, lora.rank, stack.inputs);
      add_factor(LoraFactor::kB, outputs, lora.rank);
    }
    ++number;
  }
}

std::string module_in(size_t layer, const std::string& name) {
  return fmt::format("model.layers.{}.{}", layer, name);
}

UnitLayout root_layout(const ModelConfig& config) {
  UnitLayout unit = empty_unit(config);
  add(unit, "model.embed_tokens.weight", WeightRole::kEmbedding,
      {config.vocab_size, config.hidden_size});
  add_norm(unit, config, "model.norm", WeightRole::kFinalNorm, config.hidden_size);
  if (!config.tied_head) {
    add(unit, "lm_head.weight", WeightRole::kHead, {config.vocab_size, config.hidden_size});
  }
  return unit;
}

UnitLayout block_layout(const ModelConfig& config, size_t layer) {
  UnitLayout unit = empty_unit(config);
  const auto norm = [&](const std::string& name, WeightRole role, int64_t size) {
    if (!name.empty()) add_norm(unit, config, module_in(layer, name), role, size);
  };
  const auto& [attention, mlp, branch_scale, modules] = config.layers[layer];
  const BlockStacks stacks = stacks_of(config, layer);

  using enum WeightRole;
  norm(modules.attention_norm, kAttentionNorm, config.hidden_size);
  add_stack(unit, config.lora, stacks.qkv, kQkvBias, attention.qkv_bias);
  if (attention.qk_norm != QkNorm::kNone) {
    const bool spans_all = attention.qk_norm == QkNorm::kAllHeads;
    norm(modules.query_norm, kQueryNorm, (spans_all ? attention.heads : 1) * attention.head_dim);
    norm(modules.key_norm, kKeyNorm, (spans_all ? attention.kv_heads : 1) * attention.head_dim);
  }
  add_stack(unit, config.lora, stacks.output, kOutputBias, attention.output_bias);
  norm(modules.attention_output_norm, kAttentionOutputNorm, config.hidden_size);
  norm(modules.mlp_norm, kMlpNorm, config.hidden_size);
  add_stack(unit, config.lora, stacks.gate_up, kGateUpBias, mlp.bias);
  add_stack(unit, config.lora, stacks.down, kDownBias, mlp.bias);
  norm(modules.mlp_output_norm, kMlpOutputNorm, config.hidden_size);
  return unit;
}

}  // namespace

BlockStacks stacks_of(const ModelConfig& config, size_t layer) {
  const auto projections = [&](const std::vector<std::string>& names,
                               std::vector<int64_t> outputs) {
    if (names.size() == 1) outputs = {std::reduce(outputs.begin(), outputs.end())};  // it is fused
    std::vector<Projection> all;
    all.reserve(names.size());
    for (size_t i = 0; i < names.size(); ++i)
      all.push_back({module_in(layer, names[i]), outputs.at(i)});
    return all;
  };
  const auto& [attention, mlp, branch_scale, modules] = config.layers.at(layer);
  const int64_t hidden = config.hidden_size;
  const int64_t queries = attention.heads * attention.head_dim;
  const int64_t keys = attention.kv_heads * attention.head_dim;
  return {{WeightRole::kQkv, 0, hidden, projections(modules.qkv, {queries, keys, keys})},
          {WeightRole::kOutput, 3, queries, projections({modules.output}, {hidden})},
          {WeightRole::kGateUp, 4, hidden, projections(modules.gate_up, {mlp.size, mlp.size})},
          {WeightRole::kDown, 6, mlp.size, projections({modules.down}, {hidden})}};
}

std::vector<UnitLayout> unit_layouts(const ModelConfig& config) {
  std::vector<UnitLayout> units = {root_layout(config)};
  for (size_t layer = 0; layer < config.layers.size(); ++layer) {
    units.push_back(block_layout(config, layer));
  }
  for (UnitLayout& unit : units) {
    std::erase_if(unit, [](const BufferLayout& buffer) { return buffer.size == 0; });
  }
  return units;
}

std::string factor_name(std::string_view matrix, LoraFactor factor) {
  return fmt::format("{}.lora_{}.weight", matrix.substr(0, matrix.rfind('.')),
                     factor == LoraFactor::kA ? 'A' : 'B');
}

void UnitWeights::bind(const BufferLayout& layout, const at::Tensor& values) {
  for (const Parameter& stack : merged_by_role(layout)) {
    (*this)[stack.role] = {stack.adds_one ? stack.view(values).add(1) : stack.view(values)};
  }
}

void UnitWeights::bind_gradient(const BufferLayout& layout, const at::Tensor& grads) {
  for (const Parameter& stack : merged_by_role(layout)) {
    (*this)[stack.role].grad = stack.view(grads);
  }
}

void UnitWeights::pack(const BufferLayout& layout, const Ops& ops) {
  if (layout.kind == ParameterKind::kVector) return;
  for (const Parameter& stack : merged_by_role(layout)) {
    if (stack.role == WeightRole::kEmbedding && head_role() != WeightRole::kEmbedding) continue;
    Weight& weight = (*this)[stack.role];
    const bool in_block = layout.kind == ParameterKind::kMatrix && stack.role != head_role();
    weight.packed = ops.pack(weight.value, in_block ? ops.block_operands() : OperandFormat::kPlain);
    if (weight.packed.defined() && stack.role != WeightRole::kEmbedding) {
      weight.value = at::empty(stack.shape, weight.value.options().device(at::kMeta));
    }
  }
}

void UnitWeights::overwrite(const UnitWeights& newer) const {
  for (size_t role = 0; role < weights_.size(); ++role) {
    for (const auto field : {&Weight::value, &Weight::packed}) {
      if (const at::Tensor& own = weights_[role].*field; own.defined())
        own.copy_(newer.weights_[role].*field);  // which is free for a view of the same memory
    }
  }
}

}  // namespace cohort::policy
