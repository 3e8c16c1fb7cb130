#include "policy/ops/autograd.h"

#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>

namespace cohort::policy {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

struct Closure : torch::CustomClassHolder {
  at::Tensor output;
  Backward backward;
};

struct ClosureFunction : torch::autograd::Function<ClosureFunction> {
  static at::Tensor forward(AutogradContext* context, at::TensorList /*inputs*/,
                            const c10::intrusive_ptr<Closure>& closure) {
    context->saved_data["closure"] = c10::IValue::make_capsule(closure);
    return std::move(closure->output);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const auto capsule = context->saved_data.at("closure").toCapsule();
    context->saved_data.clear();  // frees the op's activations as soon as it is differentiated
    variable_list results = static_cast<Closure&>(*capsule).backward(grads[0]);
    results.emplace_back();  // the closure is an argument too
    return results;
  }
};

}  // namespace

at::Tensor with_backward(const at::Tensor& output, const std::vector<at::Tensor>& inputs,
                         Backward backward) {
  if (!c10::GradMode::is_enabled() || std::ranges::none_of(inputs, &at::Tensor::requires_grad)) {
    return output;
  }
  const auto closure = c10::make_intrusive<Closure>();
  closure->output = output;
  closure->backward = std::move(backward);
  return ClosureFunction::apply(at::TensorList(inputs), closure);
}

}  // namespace cohort::policy
