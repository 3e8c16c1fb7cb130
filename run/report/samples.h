#pragma once

#include <nlohmann/json.hpp>
#include <string>

#include "comm/protocol/text.h"
#include "comm/protocol/trajectory.h"
#include "run/config/step.h"

namespace cohort::run {

/// One group's lines of samples.jsonl or eval_samples.jsonl.
std::string samples_of(int64_t step, const comm::Group& group, const ScoredGroup& scored_group,
                       const comm::Prepared& prepared);

/// The line of one of a warm-up step's sequences. `metrics` are that step's.
std::string sample_of(const comm::Demonstration& demonstration, int64_t index,
                      const nlohmann::ordered_json& metrics);

}  // namespace cohort::run
