#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <vector>

namespace cohort::policy {

/// The gradients of an op's inputs, in their order. An undefined tensor stands for zero.
using Grads = std::vector<at::Tensor>;

/// Maps the gradient of an output to those of its inputs.
using Backward = std::function<Grads(const at::Tensor& grad)>;

/// Returns the tensor detached and contiguous.
inline at::Tensor plain(const at::Tensor& tensor) { return tensor.detach().contiguous(); }

/// Gives `output`, which was computed outside autograd, a backward function, as a custom
/// torch.autograd.Function would. It does nothing if no gradient is needed. `backward` must not
/// hold `output` itself, which would be a reference cycle.
at::Tensor with_backward(const at::Tensor& output, const std::vector<at::Tensor>& inputs,
                         Backward backward);

}  // namespace cohort::policy
