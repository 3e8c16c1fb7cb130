#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "policy/model/layout.h"
#include "policy/ops/ops.h"

namespace cohort::policy {

/// The LoRA factors of a stack of projections. They are not merged into the stack's matrix, whose
/// rounding would erase their small update.
struct Adapter {
  // One of each for every adapted projection.
  std::vector<Weight> a;
  std::vector<Weight> b;
  std::vector<int64_t> first_outputs;
  double scale = 0;

  // With these, a stack's adapters take two matmuls and nothing else.
  Weight joined_a;
  Weight joined_b;  // all of `b` on a diagonal, or one for each expert, times the scale
};

/// A linear layer, a stack of them, or one for each expert. Any other parameter is one that has
/// only a `weight`.
struct Linear {
  std::string module;
  Weight weight;
  Weight bias;
  Adapter adapter;
  OperandFormat format = OperandFormat::kPlain;
};

/// One unit's weights, as views of flat buffers that the caller owns. Each Weight keeps its address
/// through release() and bind(), so an autograd graph may refer to it meanwhile.
class UnitWeights {
 public:
  /// `quantization` is the format of any buffer in four bits.
  UnitWeights(UnitLayout layout, Quantization quantization, std::shared_ptr<const Ops> ops);

  [[nodiscard]] const UnitLayout& layout() const { return *layout_; }
  /// Of a block.
  [[nodiscard]] size_t layer() const { return layout_->layer.value_or(0); }

  /// The weight of a module, or kNoWeight for an empty name. Throws for one that was not declared.
  const Weight& operator[](const std::string& module) const {
    return module.empty() ? kNoWeight : linear(module).weight;
  }
  [[nodiscard]] const Linear& linear(const std::string& module) const { return all_.at(module); }

  /// Takes a tensor for each buffer of the layout. An undefined one changes nothing.
  void bind(std::span<const at::Tensor> buffers);

  /// Also repacks the matrices for the ops' matmul, which pays off when they serve many small
  /// batches. Packed matrices serve only the forward pass, and do not keep their buffer alive.
  void bind_for_sampling(std::span<const at::Tensor> buffers);

  /// Takes an fp32 tensor for each buffer that trains, to which backward passes then add.
  void bind_gradients(std::span<const at::Tensor> grads);

  /// Runs a backward pass through the unit, and passes each joined B's gradient on to its parts.
  void differentiate(const std::function<void()>& backward);

  /// Lets go of all tensors.
  void release();

  /// Copies the same unit's next version into these tensors, which keep their addresses.
  void overwrite(UnitWeights& newer);

 private:
  /// Calls `body` with each parameter of the buffers that are given, as one for a whole stack.
  void for_each_stack(std::span<const at::Tensor> buffers,
                      const std::function<void(const Parameter&, Weight&, size_t buffer)>& body);
  [[nodiscard]] std::vector<Weight*> weights();

  std::shared_ptr<const UnitLayout> layout_;
  Quantization quantization_;
  std::shared_ptr<const Ops> ops_;
  std::map<std::string, Linear> all_;  // by module
};

/// The weights of all units, in the order of unit_layouts().
struct ModelWeights {
  std::vector<UnitWeights> units;

  [[nodiscard]] UnitWeights& root() { return units.front(); }
  [[nodiscard]] const UnitWeights& root() const { return units.front(); }
  [[nodiscard]] std::span<UnitWeights> blocks() { return std::span(units).subspan(1); }
  [[nodiscard]] std::span<const UnitWeights> blocks() const { return std::span(units).subspan(1); }
};

}  // namespace cohort::policy
