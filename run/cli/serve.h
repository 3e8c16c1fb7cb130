#pragma once

#include "comm/protocol/turns.h"
#include "run/config/config.h"

namespace cohort::run {

/// `cohort serve`: answers OpenAI's chat API with the config's model, until a signal ends it.
void serve_model(const Config& requested, const comm::Serve& request);

}  // namespace cohort::run
