#include "policy/model/weights.h"

#include <ATen/ops/empty.h>

#include <fmt/format.h>

namespace cohort::policy {
namespace {

UnitLayout empty_unit(const ModelConfig& config) {
  const bool base_trains = config.lora.rank == 0;
  return {{ParameterKind::kMatrix, base_trains},
          {ParameterKind::kVector, base_trains},
          {ParameterKind::kFactor, true}};
}

void add(UnitLayout& unit, std::string name, WeightRole role, std::vector<int64_t> shape) {
  const ParameterKind kind = role >= WeightRole::kFirstFactor ? ParameterKind::kFactor
                             : shape.size() == 2              ? ParameterKind::kMatrix
                                                              : ParameterKind::kVector;
  BufferLayout& buffer = unit[static_cast<size_t>(kind)];
  buffer.parameters.push_back({std::move(name), role, std::move(shape), buffer.size});
  buffer.size += buffer.parameters.back().size();
}

/// Merges adjacent parameters of the same role, such as q, k and v, into one.
std::vector<Parameter> stacks_of(const BufferLayout& layout) {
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

UnitLayout root_layout(const ModelConfig& config) {
  UnitLayout unit = empty_unit(config);
  add(unit, "model.embed_tokens.weight", WeightRole::kEmbedding,
      {config.vocab_size, config.hidden_size});
  add(unit, "model.norm.weight", WeightRole::kFinalNorm, {config.hidden_size});
  if (!config.tied_head) {
    add(unit, "lm_head.weight", WeightRole::kHead, {config.vocab_size, config.hidden_size});
  }
  return unit;
}

UnitLayout block_layout(const ModelConfig& config, int64_t layer) {
  UnitLayout unit = empty_unit(config);
  const auto name = [&](std::string_view module, std::string_view field) {
    return fmt::format("model.layers.{}.{}.{}", layer, module, field);
  };
  const auto norm = [&](std::string_view module, WeightRole role, int64_t size) {
    add(unit, name(module, "weight"), role, {size});
  };
  const auto linear = [&](std::string_view module, WeightRole role, int64_t outputs, int64_t inputs,
                          WeightRole bias_role, bool has_bias) {
    add(unit, name(module, "weight"), role, {outputs, inputs});
    if (has_bias) add(unit, name(module, "bias"), bias_role, {outputs});
    const std::string_view projection = module.substr(module.find('.') + 1);
    const std::string path = fmt::format("model.layers.{}.{}", layer, module);
    if (!config.lora.adapts(projection) || std::ranges::count(config.lora.excluded, path) > 0)
      return;
    const size_t index = std::ranges::find(kProjections, projection) - kProjections.begin();
    const auto factor = [&](LoraFactor which, int64_t rows, int64_t columns) {
      add(unit, factor_name(name(module, "weight"), which), factor_role(index, which),
          {rows, columns});
    };
    factor(LoraFactor::kA, config.lora.rank, inputs);
    factor(LoraFactor::kB, outputs, config.lora.rank);
  };
  const int64_t hidden = config.hidden_size;
  const int64_t inner = config.intermediate_size;
  const int64_t queries = config.heads * config.head_dim;
  const int64_t keys = config.kv_heads * config.head_dim;

  using enum WeightRole;
  norm("input_layernorm", kAttentionNorm, hidden);
  linear("self_attn.q_proj", kQkv, queries, hidden, kQkvBias, config.qkv_bias);
  linear("self_attn.k_proj", kQkv, keys, hidden, kQkvBias, config.qkv_bias);
  linear("self_attn.v_proj", kQkv, keys, hidden, kQkvBias, config.qkv_bias);
  if (config.qk_norm) {
    norm("self_attn.q_norm", kQueryNorm, config.head_dim);
    norm("self_attn.k_norm", kKeyNorm, config.head_dim);
  }
  linear("self_attn.o_proj", kOutput, hidden, queries, kOutputBias, config.output_bias);
  norm("post_attention_layernorm", kMlpNorm, hidden);
  linear("mlp.gate_proj", kGateUp, inner, hidden, kGateUpBias, config.mlp_bias);
  linear("mlp.up_proj", kGateUp, inner, hidden, kGateUpBias, config.mlp_bias);
  linear("mlp.down_proj", kDown, hidden, inner, kDownBias, config.mlp_bias);
  return unit;
}

}  // namespace

std::vector<UnitLayout> unit_layouts(const ModelConfig& config) {
  std::vector<UnitLayout> units = {root_layout(config)};
  for (int64_t layer = 0; layer < config.layers; ++layer) {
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
  for (const Parameter& stack : stacks_of(layout)) {
    (*this)[stack.role] = {stack.view(values)};
  }
}

void UnitWeights::bind_gradient(const BufferLayout& layout, const at::Tensor& grads) {
  for (const Parameter& stack : stacks_of(layout)) {
    (*this)[stack.role].grad = stack.view(grads);
  }
}

void UnitWeights::pack(const BufferLayout& layout, const Ops& ops) {
  if (layout.kind == ParameterKind::kVector) return;
  for (const Parameter& stack : stacks_of(layout)) {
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
