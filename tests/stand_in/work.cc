// How the stand-in runs work, and records it as a graph.
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/from_blob.h>

#include "policy/gpu.h"
#include "stand_in/stand_in.h"

namespace cohort::stand_in {
namespace {

using torch::jit::Stack;

struct Graph {
  GraphClaim claim;
  std::vector<std::function<void()>> kernels;
};

thread_local Graph* recording = nullptr;

/// Replaces each tensor on the device by one at the same address that owns no memory.
c10::IValue address_of(const c10::IValue& value) {
  if (value.isTensorList()) {
    std::vector<at::Tensor> all = value.toTensorVector();
    for (at::Tensor& tensor : all) tensor = address_of(tensor).toTensor();
    return all;
  }
  if (!value.isTensor() || !value.toTensor().defined() || value.toTensor().is_cpu()) return value;
  const at::Tensor& tensor = value.toTensor();
  return at::for_blob(tensor.data_ptr(), tensor.sizes())
      .strides(tensor.strides())
      .options(tensor.options())
      .target_device(kDevice)
      .make_tensor();
}

Stack addresses_of_last(const Stack& stack, size_t count) {
  Stack last(count);
  std::ranges::transform(torch::jit::last(stack, count), last.begin(), address_of);
  return last;
}

}  // namespace

bool is_capturing() { return recording != nullptr; }

void note_wait(std::string_view cause) {
  TORCH_CHECK(is_inside() || !is_capturing(), "The host waits for ", cause, " during a capture.");
}

void note_upload() {
  TORCH_CHECK(is_inside() || !is_capturing(), "A capture copies from the host.");
}

void run_kernel(const std::function<void()>& kernel) {
  if (is_capturing() && !is_inside()) recording->kernels.push_back(kernel);
  const Inside inside;
  kernel();
}

void run_op(Op* compute, const c10::OperatorHandle& op, Stack* stack) {
  const bool records = is_capturing() && !is_inside();
  const Stack arguments = addresses_of_last(*stack, records ? op.schema().arguments().size() : 0);
  const Inside inside;
  compute(op, stack);
  if (!records) return;
  const Stack results = addresses_of_last(*stack, op.schema().returns().size());
  recording->kernels.emplace_back([compute, op, arguments, results] {
    Stack fresh = arguments;
    compute(op, &fresh);
    for (size_t i = 0; i < results.size(); ++i) results[i].toTensor().copy_(fresh[i].toTensor());
  });
}

}  // namespace cohort::stand_in

/// The run that is recorded is also the warm-up. A replay runs none of the host's code again.
std::function<void()> cohort::policy::gpu::capture(const std::function<void()>& work) {
  using namespace stand_in;
  const auto graph = std::make_shared<Graph>();
  recording = graph.get();
  try {
    work();
  } catch (...) {
    recording = nullptr;
    throw;
  }
  recording = nullptr;
  if (has_fault("replay")) graph->kernels.erase(graph->kernels.begin());
  return [graph] {
    for (const auto& kernel : graph->kernels) run_kernel(kernel);
    check_freed_memory();
  };
}
