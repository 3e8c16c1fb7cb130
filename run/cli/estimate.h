#pragma once

#include <string>

#include "policy/model/model_config.h"
#include "run/config/config.h"

namespace cohort::run {

/// The lines in which `cohort check` estimates the device memory of each rank and rollout worker,
/// for prompts of `prompt_tokens` tokens.
std::string estimate_memory(const Config& config, const policy::ModelConfig& model,
                            int64_t prompt_tokens);

}  // namespace cohort::run
