#pragma once

#include <cstdint>

#include "comm/messages.h"

namespace cohort::rollout {

/// These change what is drawn, not the log-prob that is recorded.
struct Truncation {
  int64_t top_k = 0;  // 0 keeps all
  double top_p = 1;
  double min_p = 0;
};

enum class Transport : uint8_t { kAuto, kCollective, kZmq };

struct Options {
  int64_t prompts_per_step = 4;
  int64_t num_generations = 8;
  int64_t max_completion_length = 512;
  double temperature = 1;
  Truncation truncation;
  int64_t workers = 0;  // 0: the ranks sample
  int64_t max_staleness = 0;
  Transport sync = Transport::kAuto;
  double memory_fraction = 0.5;
  int64_t eval_generations = 1;
  double eval_temperature = 0;  // 0 takes the likeliest token

  [[nodiscard]] int32_t members_of(const comm::Prompt& prompt) const {
    return static_cast<int32_t>(prompt.is_eval() ? eval_generations : num_generations);
  }
};

}  // namespace cohort::rollout
