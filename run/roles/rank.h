#pragma once

#include <string>

#include "comm/socket.h"

namespace cohort::run {

/// The main loop of a learner rank, which answers the coordinator's requests until Stop. In a run
/// without rollout workers it also samples, between training steps.
void run_rank(const comm::Endpoint& coordinator, const std::string& name);

}  // namespace cohort::run
