#pragma once

#include <nlohmann/json.hpp>
#include <vector>

#include "comm/messages.h"
#include "run/step.h"

namespace cohort::run {

/// The lines of samples.jsonl for a step's first `groups` groups.
std::vector<nlohmann::ordered_json> samples_of(const Step& step, const comm::Prepared& prepared,
                                               size_t groups);

/// The lines of eval_samples.jsonl.
std::vector<nlohmann::ordered_json> samples_of(const Evaluation& evaluation,
                                               const comm::Prepared& prepared);

}  // namespace cohort::run
