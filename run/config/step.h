#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <optional>
#include <string>
#include <vector>

#include "comm/protocol/text.h"
#include "comm/protocol/training.h"
#include "comm/protocol/trajectory.h"
#include "learner/advantages.h"
#include "learner/loss_scaler.h"

namespace cohort::run {

/// How far a run has come. In a warm-up `step` rises to 0, where the other fields begin again.
struct Position {
  int64_t step = 0;     // finished so far, which is also the version of the weights
  int64_t cursor = 0;   // rows consumed, over all epochs
  int64_t groups = 0;   // rows that became groups; the others were too long or invalid
  int64_t tokens = 0;   // prompt and completion tokens, once per completion
  int64_t updates = 0;  // updates of the optimizer
  int64_t skipped_updates = 0;
  int64_t skipped_in_a_row = 0;
  learner::LossScaler scaler;
  /// Added to `updates` for the learning rate's schedule, which thus keeps its place in a branch
  /// whose steps have another number of updates than its trunk's.
  int64_t schedule_offset = 0;
  int64_t earlier_groups = 0;  // of a trunk with other data, which `cursor` does not count

  [[nodiscard]] int64_t dropped_rows() const { return cursor - (groups - earlier_groups); }
};

/// The number of the last line of metrics.jsonl that a checkpoint of a step covers. The warm-up's
/// lines end at −1, since 0 is the evaluation that follows its last checkpoint.
constexpr int64_t last_line_of(int64_t step) { return step > 0 ? step : step - 1; }

/// The rewards of one group, which is the completions of one prompt.
struct ScoredGroup {
  comm::Scored scored;                   // the decoded texts, and each function's scores
  std::vector<learner::Reward> rewards;  // weighted sums, by member
  int64_t failures = 0;                  // members on which any function failed

  [[nodiscard]] bool has_reward_variance() const {
    return learner::moments(rewards).std.value_or(0) > 0;
  }
};

/// A group that was sampled ahead of the training, as a checkpoint holds it.
struct PrefetchedGroup : comm::Group {
  /// Set if the run RunPlan::saves_scores(). Otherwise it is scored again.
  std::optional<comm::Scored> scored;
};

/// What a trainer logs of one optimizer update.
struct UpdateLog {
  double loss = 0;
  double grad_norm = 0;
  double learning_rate = 0;
};

/// Totals over the optimizer updates of one step.
struct UpdateTotals {
  comm::Trained sums;       // the loss and its statistics, summed over the ranks too
  comm::Updated weights;    // how the weights changed, summed over the ranks too
  int64_t loss_tokens = 0;  // the tokens that count in the loss, once for each update that has them
  double token_weight = 0;  // of the first minibatch
  double loss_scale = 1;    // the first update's
  double grad_norm = 0;     // the mean over the updates
  double learning_rate = 0;
  std::vector<UpdateLog> by_update;
  int64_t left_out = 0;  // updates, as the run had to end between two

  [[nodiscard]] bool skipped() const { return !std::isfinite(grad_norm); }
};

/// Where a step's time went, in seconds.
struct Times {
  double step = 0;
  double rollout = 0;
  double reward = 0;       // inside the reward functions, which run beside the rollout
  double reward_wait = 0;  // the batch was sampled, and only its rewards were missing
  double learn = 0;
  double sync = 0;
};

/// Totals over groups' members. A member's length is its sampled tokens, in all its parts.
struct CompletionTotals {
  double count = 0;
  double tokens = 0;
  double entropy = 0;
  double cut_off = 0;  // members whose last turn reached the length limit
  int64_t longest = 0;
  int64_t oldest_version = std::numeric_limits<int64_t>::max();
  int64_t newest_version = 0;

  void add(const CompletionTotals& other) {
    count += other.count;
    tokens += other.tokens;
    entropy += other.entropy;
    cut_off += other.cut_off;
    longest = std::max(longest, other.longest);
    oldest_version = std::min(oldest_version, other.oldest_version);
    newest_version = std::max(newest_version, other.newest_version);
  }

  void add(const comm::Group& group) {
    for (const int64_t length : group.lengths()) {
      ++count;
      tokens += static_cast<double>(length);
      longest = std::max(longest, length);
    }
    for (size_t index = 0; index < group.completions.size(); ++index) {
      const comm::Completion& completion = group.completions[index];
      entropy += completion.entropy;
      for (const int64_t version : completion.versions) {
        oldest_version = std::min(oldest_version, version);
        newest_version = std::max(newest_version, version);
      }
      const bool goes_on =
          index + 1 < group.completions.size() && group.completions[index + 1].part > 0;
      if (!goes_on && !completion.stopped) ++cut_off;
    }
  }
};

/// All that is known of a finished step.
struct Step {
  Position position;                       // after this step
  std::vector<comm::Group> groups;         // in the order of the data
  std::vector<ScoredGroup> scored_groups;  // the rewards of each of `groups`
  std::vector<ScoredGroup> replaced;       // the groups that dynamic sampling replaced
  UpdateTotals update_totals;
  int64_t sync_bytes = 0;
  Times times;
  std::string user_state;                           // after it, if the run keeps one
  std::vector<comm::Demonstration> demonstrations;  // of a warm-up: `groups`, which has no scores

  [[nodiscard]] bool is_warmup() const { return !demonstrations.empty(); }

  [[nodiscard]] CompletionTotals completions() const {
    CompletionTotals totals;
    for (const comm::Group& group : groups) totals.add(group);
    return totals;
  }
};

/// One row of the evaluation after `step`.
struct EvaluatedRow {
  int64_t step = 0;
  comm::Group group;
  ScoredGroup scored_group;
};

/// What the metrics need of an evaluation. Its tokens and texts are not kept.
struct Evaluation {
  int64_t step = 0;
  CompletionTotals completions;
  std::vector<ScoredGroup> scored_groups;  // by row, with their scores and faults alone
};

}  // namespace cohort::run
