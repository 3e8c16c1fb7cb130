#pragma once

#include <string>

#include "comm/messages.h"
#include "run/step.h"

namespace cohort::run {

/// One group's lines of samples.jsonl or eval_samples.jsonl.
std::string samples_of(int64_t step, const comm::Group& group, const GroupText& text,
                       const comm::Prepared& prepared);

}  // namespace cohort::run
