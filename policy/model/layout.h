#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string>
#include <vector>

#include "policy/model/model_config.h"
#include "policy/precision.h"

/// Where a model's parameters lie: in flat buffers, of which each unit has a few.
namespace cohort::policy {

/// How the decoder uses a parameter.
enum class Use : uint8_t {
  kAsItIs,       // a norm's weight, say
  kTable,        // its rows are looked up
  kTiedTable,    // and it is the LM head too
  kPlainMatrix,  // it is multiplied, always in the compute dtype
  kProjection,   // it is multiplied, perhaps in FP8, and in a block LoRA may adapt it
  kRouter,       // a projection that is never in FP8 or in four bits
  kExperts,      // [experts, outputs, inputs]
  kBias,         // of one of those three, like LoRA's two factors
  kFactorA,
  kFactorB,
};

/// What a parameter is to the decoder.
struct Role {
  /// The name by which the decoder asks for it: transformers' own, within its unit. Projections
  /// that share an input, such as q, k and v, are one *stack*, under the first one's name.
  std::string module;
  Use use = Use::kAsItIs;
  int64_t first_output = 0;  // of its projection, in the stack
  double scale = 0;          // of LoRA, for a factor

  [[nodiscard]] bool is_factor() const { return use == Use::kFactorA || use == Use::kFactorB; }
};

/// One named tensor of the model, and its place in a flat buffer.
struct Parameter {
  std::string name;  // its key in transformers' state dict
  Role role;
  std::vector<int64_t> shape;
  int64_t offset;              // in its buffer, in elements
  bool adds_one = false;       // the decoder reads it as 1 + its value
  bool is_frozen = false;      // by the model's `frozen`, even if its buffer trains
  bool is_transposed = false;  // in transformers, in its last two dimensions
  bool is_in_blocks = false;   // its buffer holds it as the bytes of QuantBlocks

  [[nodiscard]] int64_t weights() const { return c10::multiply_integers(shape); }

  /// The elements of its buffer that so many of its weights take.
  [[nodiscard]] int64_t size_of(int64_t count) const {
    return is_in_blocks ? count / QuantBlock::kWeights * QuantBlock::kBytes : count;
  }

  [[nodiscard]] int64_t size() const { return size_of(weights()); }
  [[nodiscard]] at::Tensor view(const at::Tensor& buffer) const {
    std::vector<int64_t> sizes = shape;
    sizes.back() = size_of(sizes.back());
    return buffer.narrow(0, offset, size()).view(sizes);
  }
};

/// The kinds of parameter, each with a buffer of its own. Matrices and LoRA's factors are rounded
/// to the compute dtype. Vectors (norms, biases and convolutions) stay fp32, and so do constants,
/// which never train. Nor do matrices in four bits.
enum class ParameterKind : uint8_t { kMatrix, kVector, kFactor, kConstant, kQuantized };

/// The parameters of one kind in one unit, end to end in a flat buffer.
struct BufferLayout {
  ParameterKind kind;
  bool trains = true;
  std::vector<Parameter> parameters;
  int64_t size = 0;

  /// The dtype in which the decoder reads this buffer.
  [[nodiscard]] at::ScalarType dtype(Precision precision) const {
    if (kind == ParameterKind::kQuantized) return at::kByte;
    const bool is_multiplied = kind == ParameterKind::kMatrix || kind == ParameterKind::kFactor;
    return is_multiplied ? compute_dtype(precision) : at::kFloat;
  }
};

/// The weights that are gathered and loaded together, like an FSDP unit.
struct UnitLayout {
  size_t index = 0;             // among the model's units
  std::optional<size_t> layer;  // of a block, or none for the root
  std::vector<BufferLayout> buffers;
};

/// The modules of the root unit, which has all that is outside the blocks.
namespace root_modules {
constexpr const char* kEmbedding = "model.embed_tokens";
constexpr const char* kFinalNorm = "model.norm";
constexpr const char* kHead = "lm_head";
// What makes each layer's own input.
constexpr const char* kLayerEmbedding = "model.embed_tokens_per_layer";
constexpr const char* kLayerProjection = "model.per_layer_model_projection";
constexpr const char* kLayerProjectionNorm = "model.per_layer_projection_norm";
}  // namespace root_modules

/// Lays out a unit's parameters in the order in which they are declared.
class UnitBuilder {
 public:
  UnitBuilder(const ModelConfig& model, std::optional<size_t> layer);

  [[nodiscard]] int64_t hidden_size() const { return model_.hidden_size; }

  /// Declares a stack of projections, with any adapters that the model's LoRA gives them. One
  /// module for several outputs is a fused projection.
  void linear(const std::vector<std::string>& modules, int64_t inputs, std::vector<int64_t> outputs,
              bool has_bias = false, Use use = Use::kProjection);

  /// Declares a layer's experts, likewise.
  void experts(const BlockModules& modules, const ExpertsConfig& all);

  /// Declares an RMS norm, unless its name is empty.
  void norm(const std::string& module, int64_t size);

  /// Declares any other parameter. Its module is its name, less any `.weight`.
  Parameter& tensor(const std::string& name, ParameterKind kind, std::vector<int64_t> shape,
                    Use use = Use::kAsItIs);

  [[nodiscard]] std::vector<BufferLayout> buffers() const;

 private:
  const ModelConfig& model_;
  std::string prefix_;                 // of a block's parameters
  std::vector<BufferLayout> buffers_;  // by kind
};

/// Returns the root unit, then one unit for each block.
std::vector<UnitLayout> unit_layouts(const ModelConfig& model);

/// The buffers of all units.
std::vector<BufferLayout> buffer_layouts(const ModelConfig& model);

/// The matrices of the blocks' projections, routers and experts, layer by layer.
std::vector<Parameter> block_matrices_of(const ModelConfig& model);

/// Whether a matrix has four-bit values. It is in blocks only if its whole stack has, and its rows
/// are whole blocks.
bool is_quantized(const ModelConfig& model, const Parameter& parameter);

/// A name without its last part, which for `x.weight` is the module's.
std::string module_of(std::string_view name);

/// PEFT's name for one of a module's two LoRA factors.
std::string factor_name(std::string_view module, Use factor);

/// Throws BadInput if a pattern of `model.frozen` matches nothing, or nothing is left to train.
void check_frozen(const ModelConfig& model);

}  // namespace cohort::policy
