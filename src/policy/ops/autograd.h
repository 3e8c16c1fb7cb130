#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <vector>

namespace cohort::policy {

/// One for each input of an op. An undefined one stands for zero.
using Grads = std::vector<at::Tensor>;

/// Maps the gradient of an output to those of its inputs.
using Backward = std::function<Grads(const at::Tensor& grad)>;

/// The values alone: contiguous, and outside the graph.
inline at::Tensor plain(const at::Tensor& tensor) { return tensor.detach().contiguous(); }

/// Puts an output that was computed outside autograd into the graph, if that is recording.
/// `backward` must not hold `output` itself, which would then keep itself alive.
at::Tensor with_backward(const at::Tensor& output, const std::vector<at::Tensor>& inputs,
                         Backward backward);

}  // namespace cohort::policy
