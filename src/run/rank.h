#pragma once

#include <string>

#include "comm/socket.h"

namespace cohort::run {

/// The loop of a learner rank. In a run without workers it takes turns with a sampler of its own.
/// It returns on Stop.
void run_rank(const comm::Endpoint& coordinator, const std::string& name);

}  // namespace cohort::run
