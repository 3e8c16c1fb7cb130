#pragma once

#include <memory>

#include "policy/model/model_config.h"
#include "policy/ops/ops.h"

namespace cohort::run {

/// Tests a GPU's tuned ops on one layer of each kind that the model has, with random weights: a few
/// tokens are trained on and sampled from, against the reference ops, and a CUDA graph is replayed,
/// against an eager pass. Throws an error that names what went wrong, and the remedy.
///
/// No other CUDA graph may be in use, since destroying the test's would invalidate it.
void run_self_test(const policy::ModelConfig& model, const std::shared_ptr<const policy::Ops>& ops);

}  // namespace cohort::run
