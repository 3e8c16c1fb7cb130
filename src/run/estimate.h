#pragma once

#include <string>

#include "policy/model_config.h"
#include "run/config.h"

namespace cohort::run {

/// Lines for `cohort check` on the memory that each rank and worker will need on its device.
std::string estimate_memory(const Config& config, const policy::ModelConfig& model,
                            int64_t prompt_tokens);

}  // namespace cohort::run
