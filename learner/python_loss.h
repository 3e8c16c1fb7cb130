#pragma once

#include <map>
#include <string>

#include "learner/loss_terms.h"

namespace cohort::learner {

/// The policy term of a loss that is written in Python. It sends the micro-batch's values there,
/// and sets `losses` to what has the function's value and gradient at these log-probs.
void apply_python_loss(const LossInputs& inputs, std::map<std::string, at::Tensor> arguments,
                       TokenLosses& losses);

}  // namespace cohort::learner
