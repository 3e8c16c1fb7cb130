#include "learner/graph_cuts.h"

#include <torch/csrc/autograd/autograd.h>

namespace cohort::learner {

policy::Stream cut(policy::Stream stream) {
  for (at::Tensor* tensor : stream.tensors()) {
    if (!tensor->is_leaf() || !tensor->requires_grad()) *tensor = tensor->detach().requires_grad_();
  }
  return stream;
}

void Roots::add(policy::Stream output, policy::Stream leaves) {
  const std::vector<at::Tensor*> made = output.tensors();
  const std::vector<at::Tensor*> used = leaves.tensors();
  for (size_t i = 0; i < made.size(); ++i) {
    if (made[i]->is_leaf() || !used[i]->grad().defined()) continue;
    tensors.push_back(*made[i]);
    grads.push_back(used[i]->grad());
  }
}

void Roots::backward() const { torch::autograd::backward(tensors, grads); }

}  // namespace cohort::learner
