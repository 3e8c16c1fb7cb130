#pragma once

#include <string>

namespace cohort::run {

/// The loop of a learner rank, which takes turns with its own sampler. It returns on Stop.
void run_rank(const std::string& address, int index);

}  // namespace cohort::run
