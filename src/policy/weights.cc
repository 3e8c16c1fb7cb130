#include "policy/weights.h"

#include <format>

namespace cohort::policy {
namespace {

UnitLayout empty_unit() { return {{.kind = Kind::kMatrix}, {.kind = Kind::kVector}}; }

void add(UnitLayout& unit, std::string name, Role role, std::vector<int64_t> shape) {
  BufferLayout& buffer = unit[shape.size() == 2 ? 0 : 1];
  buffer.parameters.push_back({std::move(name), role, std::move(shape), buffer.size});
  buffer.size += buffer.parameters.back().size();
}

UnitLayout root_layout(const ModelConfig& config) {
  UnitLayout unit = empty_unit();
  add(unit, "model.embed_tokens.weight", Role::kEmbedding, {config.vocab_size, config.hidden_size});
  add(unit, "model.norm.weight", Role::kFinalNorm, {config.hidden_size});
  if (!config.tied_head) {
    add(unit, "lm_head.weight", Role::kHead, {config.vocab_size, config.hidden_size});
  }
  return unit;
}

UnitLayout block_layout(const ModelConfig& config, int64_t layer) {
  UnitLayout unit = empty_unit();
  const auto name = [&](std::string_view module, std::string_view field) {
    return std::format("model.layers.{}.{}.{}", layer, module, field);
  };
  const auto norm = [&](std::string_view module, Role role, int64_t size) {
    add(unit, name(module, "weight"), role, {size});
  };
  const auto linear = [&](std::string_view module, Role role, int64_t outputs, int64_t inputs,
                          Role bias_role, bool has_bias) {
    add(unit, name(module, "weight"), role, {outputs, inputs});
    if (has_bias) add(unit, name(module, "bias"), bias_role, {outputs});
  };
  const int64_t hidden = config.hidden_size;
  const int64_t inner = config.intermediate_size;
  const int64_t queries = config.heads * config.head_dim;
  const int64_t keys = config.kv_heads * config.head_dim;

  using enum Role;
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
  return units;
}

void UnitWeights::bind(const BufferLayout& layout, const at::Tensor& values,
                       const at::Tensor& grads) {
  std::vector<Parameter> stacks;
  for (const Parameter& parameter : layout.parameters) {
    if (!stacks.empty() && stacks.back().role == parameter.role) {
      stacks.back().shape[0] += parameter.shape[0];
    } else {
      stacks.push_back(parameter);
    }
  }
  for (const Parameter& stack : stacks) {
    weights_[static_cast<size_t>(stack.role)] = {
        .value = stack.view(values), .grad = grads.defined() ? stack.view(grads) : at::Tensor()};
  }
}

void UnitWeights::pack(const Ops& ops) {
  for (const Role role : {head_role(), Role::kQkv, Role::kOutput, Role::kGateUp, Role::kDown}) {
    Weight& weight = weights_[static_cast<size_t>(role)];
    if (weight.value.defined()) weight.packed = ops.pack(weight.value);
  }
}

}  // namespace cohort::policy
