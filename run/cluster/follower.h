#pragma once

#include "run/cluster/launch.h"
#include "run/config/config.h"

namespace cohort::run {

/// Supervises a machine other than the first: it starts the processes that the first machine asks
/// for, and ends with the same exit status.
void follow_first_machine(const Config& config, const Launch& launch);

}  // namespace cohort::run
