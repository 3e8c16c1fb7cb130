#pragma once

#include <string>

#include "comm/socket.h"

namespace cohort::run {

/// The loop of a rollout worker that a supervisor started. It returns on Stop.
void run_worker(const comm::Endpoint& coordinator, const std::string& name);

/// The same loop for a worker that a user adds. When its connection is lost it joins again, until
/// the run has ended.
void join_run(const comm::Door& named);

}  // namespace cohort::run
