#pragma once

#include <nlohmann/json.hpp>
#include <vector>

#include "comm/messages.h"
#include "run/config.h"
#include "run/step.h"

namespace cohort::run {

/// A step's line of metrics.jsonl. docs/run-folder.md describes the fields.
nlohmann::ordered_json metrics_of(const Step& step, const comm::Prepared& task,
                                  const Config& config);

/// The lines of samples.jsonl for a step's first `groups` groups.
std::vector<nlohmann::ordered_json> samples_of(const Step& step, const comm::Prepared& task,
                                               size_t groups);

}  // namespace cohort::run
