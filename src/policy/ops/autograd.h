#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <vector>

namespace cohort::policy {

/// Maps the gradient of an output to those of its inputs. An undefined one stands for zero.
using Backward = std::function<std::vector<at::Tensor>(const at::Tensor& grad)>;

/// Puts an output that was computed outside autograd into the graph, if that is recording.
/// `backward` must not hold `output` itself, which would then keep itself alive.
at::Tensor with_backward(const at::Tensor& output, const std::vector<at::Tensor>& inputs,
                         Backward backward);

}  // namespace cohort::policy
