#pragma once

#include <cmath>
#include <cstdint>
#include <string>
#include <vector>

#include "comm/messages.h"
#include "learner/advantages.h"
#include "learner/loss_scaler.h"

namespace cohort::run {

/// How far a run has come.
struct Position {
  int64_t step = 0;     // finished so far, which is also the version of the weights
  int64_t cursor = 0;   // rows consumed, over all epochs
  int64_t groups = 0;   // rows that became groups; the others were too long
  int64_t tokens = 0;   // of prompts and completions, once per completion
  int64_t updates = 0;  // of the optimizer
  int64_t skipped_updates = 0;
  int64_t skipped_in_a_row = 0;
  learner::LossScaler scaler;
};

struct GroupText {
  comm::Scored scored;
  std::vector<learner::Reward> rewards;  // weighted sums, by completion
  int64_t failures = 0;                  // completions on which any function failed

  [[nodiscard]] bool teaches() const { return learner::moments(rewards).std.value_or(0) > 0; }
};

/// Over the updates of one step.
struct Learned {
  comm::Trained sums;       // over the ranks too
  comm::Updated weights;    // likewise
  int64_t loss_tokens = 0;  // of the batch
  double token_weight = 0;
  double loss_scale = 1;  // the first update's
  double grad_norm = 0;   // the mean
  double learning_rate = 0;

  [[nodiscard]] bool skipped() const { return !std::isfinite(grad_norm); }
};

/// In seconds.
struct Times {
  double step = 0;
  double rollout = 0;
  double reward = 0;  // inside the reward functions, which run beside the rollout
  double learn = 0;
  double sync = 0;
};

/// All that is known of a finished step.
struct Step {
  Position position;                // after it
  std::vector<comm::Group> groups;  // in the order of the data
  std::vector<GroupText> texts;     // by group
  std::vector<GroupText> replaced;  // by dynamic sampling
  Learned learned;
  int64_t sync_bytes = 0;
  Times times;
};

struct Evaluation {
  int64_t step = 0;
  std::vector<comm::Group> groups;
  std::vector<GroupText> texts;
};

}  // namespace cohort::run
