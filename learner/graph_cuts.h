#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "policy/batch.h"

/// Each block has an autograd graph of its own, so that the backward pass can be driven one block
/// at a time. The graph is cut where a block's output becomes the next one's input.
namespace cohort::learner {

/// Returns a stream of the same values, all of which are leaves. A tensor that a block only passed
/// on stays the leaf that it was, and so sums its gradient over all blocks that use it.
policy::Stream cut(policy::Stream stream);

/// Tensors, each with the gradient to backpropagate from it.
struct Roots {
  std::vector<at::Tensor> tensors;
  std::vector<at::Tensor> grads;

  /// Adds what a block has made of `output`, with the gradients that its cut, `leaves`, has got.
  void add(policy::Stream output, policy::Stream leaves);
  void backward() const;
};

}  // namespace cohort::learner
