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
  kFirstFactor,  // LoRA's A and B for each of kProjections
  kCount = kFirstFactor + (2 * kProjections.size()),
};

enum class Factor : uint8_t { kA, kB };

constexpr Role factor_role(size_t projection, Factor factor) {
  return static_cast<Role>(static_cast<size_t>(Role::kFirstFactor) + (2 * projection) +
                           static_cast<size_t>(factor));
}

/// The name of a factor, from that of the matrix that it adapts.
std::string factor_name(std::string_view matrix, Factor factor);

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

/// Matrices and LoRA's factors are rounded to the compute dtype. Norms and biases stay fp32.
enum class Kind : uint8_t { kMatrix, kVector, kFactor };

/// The parameters of one kind in one unit, end to end in a flat buffer.
struct BufferLayout {
  Kind kind;
  bool trains = true;
  std::vector<Parameter> parameters;
  int64_t size = 0;

  /// What the decoder reads.
  [[nodiscard]] at::ScalarType dtype(Precision precision) const {
    return kind == Kind::kVector ? at::kFloat : compute_dtype(precision);
  }
};

using UnitLayout = std::vector<BufferLayout>;

/// The root (embedding, final norm and head), then one unit per block.
std::vector<UnitLayout> unit_layouts(const ModelConfig& config);

/// One unit's weights, as views of buffers that the caller owns. An absent role is undefined.
class UnitWeights {
 public:
  /// Points the roles of `layout` at flat values, or at flat fp32 gradients.
  void bind(const BufferLayout& layout, const at::Tensor& values);
  void bind_gradient(const BufferLayout& layout, const at::Tensor& grads);

  /// Lays the matrices of `layout` out for `ops`, which pays when they serve many small batches.
  /// They then serve the forward pass only, and no longer keep their buffer alive.
  void pack(const BufferLayout& layout, const Ops& ops);

  const Weight& operator[](Role role) const { return weights_[static_cast<size_t>(role)]; }

  /// A tied head is the embedding itself, so its gradient sums both uses.
  [[nodiscard]] Role head_role() const {
    return (*this)[Role::kHead].value.defined() ? Role::kHead : Role::kEmbedding;
  }

 private:
  std::array<Weight, static_cast<size_t>(Role::kCount)> weights_;
};

}  // namespace cohort::policy
