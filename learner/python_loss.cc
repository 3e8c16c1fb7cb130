#include "learner/python_loss.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/tensor.h>

#include "policy/upload.h"

namespace cohort::learner {

void apply_python_loss(const LossInputs& inputs, std::map<std::string, at::Tensor> arguments,
                       TokenLosses& losses) {
  arguments.insert({{"logprobs", inputs.logprobs},
                    {"old_logprobs", inputs.old_logprobs},
                    {"sampler_logprobs", inputs.sampler_logprobs},
                    {"advantages", losses.advantages},
                    {"weights", losses.weights}});
  for (const auto& [name, column] : kColumnArguments) {
    if (inputs.columns.contains(column)) arguments.emplace(name, inputs.columns.at(column));
  }
  comm::TokenValues values;
  for (const auto& [name, tensor] : arguments) {
    const at::Tensor on_host = tensor.detach().cpu().contiguous();
    const auto* first = on_host.const_data_ptr<double>();
    values[name].assign(first, first + on_host.numel());
  }

  const comm::LossComputed answer = inputs.ask_python(std::move(values));
  const auto on_device = [&](const std::vector<double>& each) {
    return policy::upload(at::tensor(each), inputs.logprobs.device());
  };
  losses.loss = on_device(answer.losses);
  for (const auto& [name, gradient] : answer.gradients) {
    const at::Tensor& input = arguments.at(name);
    losses.loss = losses.loss + on_device(gradient) * (input - input.detach());
  }
  if (answer.is_per_completion) losses.average = Average::kCompletions;
}

}  // namespace cohort::learner
