#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <span>
#include <string>
#include <vector>

#include "policy/model_config.h"
#include "policy/ops/ops.h"

namespace cohort::policy {

/// What the decoder uses a weight for. Parameters of one role are stacked, so that q, k and v, or
/// gate and up, take one matmul.
enum class Role : uint8_t {
  kEmbedding,
  kFinalNorm,
  kHead,
  kAttentionNorm,
  kQkv,
  kQkvBias,
  kQueryNorm,
  kKeyNorm,
  kOutput,
  kOutputBias,
  kMlpNorm,
  kGateUp,
  kGateUpBias,
  kDown,
  kDownBias,
  kCount,
};

struct Parameter {
  std::string name;  // as in transformers
  Role role;
  std::vector<int64_t> shape;
  int64_t offset;  // in its buffer, in elements

  [[nodiscard]] int64_t size() const { return c10::multiply_integers(shape); }
  [[nodiscard]] at::Tensor view(const at::Tensor& buffer) const {
    return buffer.narrow(0, offset, size()).view(shape);
  }
};

/// Matrices are rounded to the compute dtype. Vectors, the norms and biases, stay fp32.
enum class Kind : uint8_t { kMatrix, kVector };

/// The parameters of one kind in one unit, end to end in a flat buffer.
struct BufferLayout {
  Kind kind;
  std::vector<Parameter> parameters;
  int64_t size = 0;
};

using UnitLayout = std::vector<BufferLayout>;

/// The root (embedding, final norm and head), then one unit per block.
std::vector<UnitLayout> unit_layouts(const ModelConfig& config);

/// One unit's weights, as views of buffers that the caller owns. An absent role is undefined.
class UnitWeights {
 public:
  /// Points the roles of `layout` at `values`, and at `grads` unless that is undefined.
  void bind(const BufferLayout& layout, const at::Tensor& values, const at::Tensor& grads = {});

  /// Lays the matrices out for `ops`, which pays when they serve many small batches.
  void pack(const Ops& ops);

  const Weight& operator[](Role role) const { return weights_[static_cast<size_t>(role)]; }

  /// A tied head is the embedding itself, so its gradient sums both uses.
  [[nodiscard]] Role head_role() const {
    return (*this)[Role::kHead].value.defined() ? Role::kHead : Role::kEmbedding;
  }

 private:
  std::array<Weight, static_cast<size_t>(Role::kCount)> weights_;
};

}  // namespace cohort::policy
