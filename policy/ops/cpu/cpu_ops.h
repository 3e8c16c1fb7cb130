#pragma once

#include <memory>

#include "policy/ops/ops.h"

namespace cohort::policy {

/// Threaded and vectorised ops. On one instruction set a token's numbers depend only on its own
/// context: not on the rest of the batch, the thread count, or whether it is decoded or trained on.
std::shared_ptr<const Ops> make_cpu_ops(Precision precision);

}  // namespace cohort::policy
