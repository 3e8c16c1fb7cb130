#pragma once

#include <memory>
#include <stdexcept>
#include <string_view>

#include "policy/ops/ops.h"

namespace cohort::policy {

/// Two computations of one result differ by more than rounding explains.
struct Mismatch : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// Throws a Mismatch that names `result`.
void require_agreement(std::string_view result, const at::Tensor& actual,
                       const at::Tensor& expected);

/// Returns ops that give the results of `tuned`, and hold each op of a forward pass to the
/// reference on the same operands. While autograd is on, they hold its gradients to it too, but
/// return no graph. Errors do not add up from op to op, so a Mismatch names the one at fault.
std::shared_ptr<const Ops> make_checked_ops(std::shared_ptr<const Ops> tuned);

}  // namespace cohort::policy
