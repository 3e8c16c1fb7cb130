#include "policy/ops/ops.h"

#include "policy/ops/cpu/cpu_ops.h"
#include "policy/ops/gpu/gpu_ops.h"
#include "policy/ops/reference.h"

namespace cohort::policy {

std::shared_ptr<const Ops> make_ops(Kernels kernels, Precision precision, at::Device device) {
  if (kernels == Kernels::kReference) return make_reference_ops(precision, device);
  return device.is_cpu() ? make_cpu_ops(precision) : make_gpu_ops(precision, device);
}

}  // namespace cohort::policy
