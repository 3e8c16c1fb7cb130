#include "policy/ops/ops.h"

#include "policy/ops/cpu/cpu_ops.h"
#include "policy/ops/reference.h"

namespace cohort::policy {

std::shared_ptr<const Ops> make_ops(Kernels kernels, Precision precision) {
  return kernels == Kernels::kTuned ? make_cpu_ops(precision) : make_reference_ops(precision);
}

}  // namespace cohort::policy
