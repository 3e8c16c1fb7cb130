#pragma once

#include <memory>

#include "policy/ops/ops.h"

namespace cohort::policy {

/// Plain ATen under autocast: what every tuned op is tested against.
std::shared_ptr<const Ops> make_reference_ops(Precision precision, at::Device device);

}  // namespace cohort::policy
