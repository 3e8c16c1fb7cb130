#include "policy/model/layout.h"

#include <fnmatch.h>

#include <fmt/format.h>
#include <numeric>
#include <set>

#include "base/errors.h"
#include "policy/model/wrapper.h"

namespace cohort::policy {
namespace {

using namespace root_modules;

Parameter& append(BufferLayout& buffer, Parameter parameter) {
  parameter.offset = buffer.size;
  buffer.size += parameter.size();
  return buffer.parameters.emplace_back(std::move(parameter));
}

/// A wrapped text model's parameters have their names in the wrapper too.
bool matches(const std::string& pattern, const Parameter& parameter) {
  const auto fits = [&](const std::string& name) {
    return fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
  };
  const std::string& name = parameter.name;
  return fits(name) || (name.starts_with("model.") &&
                        (fits(wrapped_name(name)) || fits(wrapped_name(name, "text_model"))));
}

void declare_root(UnitBuilder& unit, const ModelConfig& model) {
  const auto matrix = [&](const std::string& module, int64_t rows, int64_t columns, Use use) {
    unit.tensor(module + ".weight", ParameterKind::kMatrix, {rows, columns}, use);
  };
  const int64_t hidden = model.hidden_size;
  matrix(kEmbedding, model.vocab_size, hidden, model.tied_head ? Use::kTiedTable : Use::kTable);
  unit.norm(kFinalNorm, hidden);
  if (!model.tied_head) matrix(kHead, model.vocab_size, hidden, Use::kPlainMatrix);
  if (const int64_t size = model.layer_input_size; size > 0) {
    const int64_t all = size * std::ssize(model.layers);
    matrix(kLayerEmbedding, model.layer_input_rows, all, Use::kTable);
    matrix(kLayerProjection, all, hidden, Use::kProjection);
    unit.norm(kLayerProjectionNorm, size);
  }
}

void declare_mlp(UnitBuilder& unit, const LayerConfig& layer) {
  const int64_t hidden = unit.hidden_size();
  const BlockModules& modules = layer.modules;
  if (const MlpConfig& mlp = layer.mlp; mlp.size > 0) {
    unit.linear(modules.gate_up, hidden, {mlp.size, mlp.size}, mlp.bias);
    unit.linear({modules.down}, mlp.size, {hidden}, mlp.bias);
  }
  if (!layer.experts) return;
  unit.linear({modules.router}, hidden, {layer.experts->count}, layer.experts->bias, Use::kRouter);
  unit.experts(modules, *layer.experts);
  if (layer.mlp.size > 0) unit.linear({modules.shared_expert_gate}, hidden, {1});
}

void declare_block(UnitBuilder& unit, const LayerConfig& layer, int64_t layer_input_size) {
  const int64_t hidden = unit.hidden_size();
  const BlockModules& modules = layer.modules;
  unit.norm(modules.mixer_norm, hidden);
  layer.mixer->declare(unit);
  unit.norm(modules.mixer_output_norm, hidden);
  unit.norm(modules.mlp_norm, hidden);
  declare_mlp(unit, layer);
  unit.norm(modules.mlp_output_norm, hidden);
  if (layer_input_size > 0) {
    unit.linear({modules.layer_input_gate}, hidden, {layer_input_size});
    unit.linear({modules.layer_input_output}, layer_input_size, {hidden});
    unit.norm(modules.layer_input_norm, hidden);
  }
  if (!modules.output_scale.empty())
    unit.tensor(modules.output_scale, ParameterKind::kConstant, {1});
}

}  // namespace

UnitBuilder::UnitBuilder(const ModelConfig& model, std::optional<size_t> layer)
    : model_(model),
      prefix_(layer ? fmt::format("model.layers.{}.", *layer) : ""),
      buffers_{{ParameterKind::kMatrix, /*trains=*/model.lora.rank == 0},
               {ParameterKind::kVector, /*trains=*/model.lora.rank == 0},
               {ParameterKind::kFactor, /*trains=*/true},
               {ParameterKind::kConstant, /*trains=*/false}} {}

Parameter& UnitBuilder::tensor(const std::string& name, ParameterKind kind,
                               std::vector<int64_t> shape, Use use) {
  const Role role{name.ends_with(".weight") ? module_of(name) : name, use};
  return append(buffers_[static_cast<size_t>(kind)], {prefix_ + name, role, std::move(shape)});
}

void UnitBuilder::norm(const std::string& module, int64_t size) {
  if (module.empty()) return;
  tensor(module + ".weight", ParameterKind::kVector, {size}).adds_one = model_.norms_add_one;
}

void UnitBuilder::linear(const std::vector<std::string>& modules, int64_t inputs,
                         std::vector<int64_t> outputs, bool has_bias, Use use) {
  if (modules.size() == 1) outputs = {std::reduce(outputs.begin(), outputs.end())};
  const LoraConfig& lora = model_.lora;
  int64_t first_output = 0;
  for (size_t i = 0; i < modules.size(); first_output += outputs[i++]) {
    const auto add = [&](const std::string& name, ParameterKind kind, Use own,
                         std::vector<int64_t> shape) {
      tensor(name, kind, std::move(shape)).role = {modules.front(), own, first_output,
                                                   lora.scale_of(modules[i])};
    };
    const std::string& module = modules[i];
    add(module + ".weight", ParameterKind::kMatrix, use, {outputs.at(i), inputs});
    if (has_bias) add(module + ".bias", ParameterKind::kVector, Use::kBias, {outputs[i]});
    if (!lora.adapts(prefix_ + module)) continue;
    add(factor_name(module, Use::kFactorA), ParameterKind::kFactor, Use::kFactorA,
        {lora.rank, inputs});
    add(factor_name(module, Use::kFactorB), ParameterKind::kFactor, Use::kFactorB,
        {outputs[i], lora.rank});
  }
}

// PEFT's factors have a flat dimension in place of the experts' and the rank's. It wraps the
// experts' module once for each matrix that it adapts, so the first may be a level further in.
void UnitBuilder::experts(const BlockModules& modules, const ExpertsConfig& all) {
  const LoraConfig& lora = model_.lora;
  const auto declare = [&](const std::string& name, int64_t outputs, int64_t inputs,
                           const std::string& wrapper) {
    tensor(name, ParameterKind::kMatrix, {all.count, outputs, inputs}, Use::kExperts)
        .is_transposed = all.are_transposed;
    if (all.bias)
      tensor(name + "_bias", ParameterKind::kVector, {all.count, outputs}).role = {name,
                                                                                   Use::kBias};
    if (!lora.adapts(prefix_ + name)) return;
    const auto factor = [&](Use use, std::vector<int64_t> shape) {
      tensor(factor_name(wrapper, use), ParameterKind::kFactor, std::move(shape)).role = {
          name, use, 0, lora.scale_of(name)};
    };
    factor(Use::kFactorA, {all.count, lora.rank_of(name), inputs});
    factor(Use::kFactorB, {outputs, lora.rank_of(name), all.count});
  };
  const std::string module = module_of(modules.experts_down);
  declare(modules.experts_gate_up, 2 * all.size, hidden_size(),
          lora.adapts(prefix_ + modules.experts_down) ? module + ".base_layer" : module);
  declare(modules.experts_down, hidden_size(), all.size, module);
}

// Frozen parameters move to buffers of their own, which have no gradient and no optimizer state. A
// stack is one matrix, so it stays unless all its parts are frozen. LoRA's factors stay too, since
// a checkpoint holds the whole adapter.
std::vector<BufferLayout> UnitBuilder::buffers() const {
  std::vector<BufferLayout> split;
  for (BufferLayout buffer : buffers_) {
    std::set<std::string> staying;
    std::set<std::string> wide;
    for (Parameter& parameter : buffer.parameters) {
      parameter.is_frozen = std::ranges::any_of(
          model_.frozen, [&](const std::string& pattern) { return matches(pattern, parameter); });
      if (!parameter.is_frozen || !buffer.trains || buffer.kind == ParameterKind::kFactor)
        staying.insert(parameter.role.module);
      if (!is_quantized(model_, parameter) || parameter.shape.back() % QuantBlock::kWeights != 0)
        wide.insert(parameter.role.module);
    }
    BufferLayout rest{buffer.kind, buffer.trains};
    BufferLayout frozen{buffer.kind, /*trains=*/false};
    BufferLayout quantized{ParameterKind::kQuantized, /*trains=*/false};
    for (Parameter& parameter : buffer.parameters) {
      parameter.is_in_blocks = !wide.contains(parameter.role.module);
      BufferLayout& unquantized = staying.contains(parameter.role.module) ? rest : frozen;
      append(parameter.is_in_blocks ? quantized : unquantized, parameter);
    }
    split.insert(split.end(), {rest, frozen, quantized});
  }
  std::erase_if(split, [](const BufferLayout& buffer) { return buffer.size == 0; });
  return split;
}

std::vector<UnitLayout> unit_layouts(const ModelConfig& model) {
  UnitBuilder root(model, {});
  declare_root(root, model);
  std::vector<UnitLayout> units = {{.buffers = root.buffers()}};
  for (size_t layer = 0; layer < model.layers.size(); ++layer) {
    UnitBuilder block(model, layer);
    declare_block(block, model.layers[layer], model.layer_input_size);
    units.push_back({units.size(), layer, block.buffers()});
  }
  return units;
}

std::vector<BufferLayout> buffer_layouts(const ModelConfig& model) {
  std::vector<BufferLayout> all;
  for (UnitLayout& unit : unit_layouts(model))
    std::ranges::move(unit.buffers, std::back_inserter(all));
  return all;
}

std::vector<Parameter> block_matrices_of(const ModelConfig& model) {
  std::vector<Parameter> all;
  for (const UnitLayout& unit : unit_layouts(model)) {
    for (const BufferLayout& buffer : unit.buffers) {
      if (unit.layer &&
          (buffer.kind == ParameterKind::kMatrix || buffer.kind == ParameterKind::kQuantized))
        std::ranges::copy(buffer.parameters, std::back_inserter(all));
    }
  }
  return all;
}

bool is_quantized(const ModelConfig& model, const Parameter& parameter) {
  const Use use = parameter.role.use;
  return model.quantization && !model.unquantized.contains(parameter.name) &&
         (use == Use::kExperts ||
          (use == Use::kProjection && model.quantization == Quantization::kNf4));
}

std::string module_of(std::string_view name) {
  return std::string(name.substr(0, name.rfind('.')));
}

std::string factor_name(std::string_view module, Use factor) {
  return fmt::format("{}.lora_{}.weight", module, factor == Use::kFactorA ? 'A' : 'B');
}

void check_frozen(const ModelConfig& model) {
  std::vector<std::string> unmatched = model.frozen;
  bool trains = false;
  for (const BufferLayout& buffer : buffer_layouts(model)) {
    for (const Parameter& parameter : buffer.parameters) {
      trains |= buffer.trains && !parameter.is_frozen;
      std::erase_if(unmatched, [&](const std::string& each) { return matches(each, parameter); });
    }
  }
  if (!unmatched.empty()) {
    throw BadInput(fmt::format(
        "model.frozen has {:.200}, which matches no parameter. Write whole names, such as "
        "model.embed_tokens.weight or model.layers.0.*{}",
        unmatched.front(), model.tied_head ? " (this model's head is its embedding)." : ""));
  }
  if (!trains) throw BadInput("model.frozen leaves no parameter to train.");
}

}  // namespace cohort::policy
