#pragma once

#include "run/config.h"
#include "run/launch.h"

namespace cohort::run {

/// Supervises a machine other than the first, which tells it what to start. It ends as that one
/// does.
void follow_first_machine(const Config& config, const Launch& launch);

}  // namespace cohort::run
