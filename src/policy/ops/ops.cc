#include "policy/ops/ops.h"

#include "policy/ops/cpu/cpu_ops.h"
#include "policy/ops/reference.h"

namespace cohort::policy {

std::shared_ptr<const Ops> make_ops(Kernels kernels, Precision precision) {
  const at::ScalarType dtype = precision == Precision::kFp32 ? at::kFloat : at::kBFloat16;
  return kernels == Kernels::kTuned ? make_cpu_ops(dtype) : make_reference_ops(dtype);
}

}  // namespace cohort::policy
