#pragma once

#include <string>

#include "comm/socket.h"

namespace cohort::run {

/// The loop of a rollout worker that a supervisor started. It returns on Stop.
void run_worker(const comm::Endpoint& coordinator, const std::string& name);

/// `cohort rollout --join`: the loop of a rollout worker that a user adds. When its connection is
/// lost it joins again, until the run has ended.
void join_run(const comm::TcpEndpoint& named);

}  // namespace cohort::run
