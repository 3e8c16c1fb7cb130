#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/GradMode.h>

#include <vector>

#include "policy/decoder.h"

namespace cohort::learner {

/// A prompt that is computed once for several micro-batches of its completions.
///
/// Completions depend on their prompt only through its keys and values. So the prompt's forward
/// pass keeps those, each micro-batch attends to them and adds to their gradients, and the prompt's
/// one backward pass starts from the sums. Until then it also keeps the prompt's activations, or
/// only each block's input if the blocks ran without autograd.
class HeldPrompt {
 public:
  /// If autograd is off here, no backward pass follows, and only the keys and values are kept.
  HeldPrompt(const policy::Decoder& decoder, const policy::UnitWeights& root, policy::Batch prompt);

  /// Runs a block on a micro-batch whose first slots are the prompt's. The first call for each
  /// layer runs it on the prompt too, so those calls must come in order.
  [[nodiscard]] at::Tensor block(size_t layer, const policy::UnitWeights& weights,
                                 const policy::Batch& batch, const at::Tensor& hidden);

  /// Backpropagates the prompt through a block, once the last micro-batch has been. Call it from
  /// the last layer to the first, and then embed_backward().
  void block_backward(size_t layer, const policy::UnitWeights& weights);
  void embed_backward(const policy::UnitWeights& root) const;

 private:
  /// The prompt's keys or its values in one layer.
  struct Shared {
    at::Tensor rows;
    at::Tensor grad;  // fp32: the sum over the micro-batches so far

    /// Returns these rows followed by `own`. Their part of the gradient is added to `grad`.
    at::Tensor followed_by(const at::Tensor& own);
  };
  struct Layer {
    at::Tensor input;
    Shared keys;
    Shared values;
    at::Tensor output;  // undefined in the last layer, where nothing depends on it
  };

  void forward(size_t layer, const policy::UnitWeights& weights);

  const policy::Decoder& decoder_;
  policy::Batch prompt_;
  bool has_backward_ = c10::GradMode::is_enabled();
  std::vector<Layer> layers_;
  at::Tensor hidden_grad_;  // of the input of the block that was backpropagated last
};

}  // namespace cohort::learner
