#pragma once

#include <optional>

#include "run/config/config.h"
#include "run/config/step.h"

namespace cohort::run {

/// What the Python API asks of a run that it has started.
struct CallerOptions {
  bool exists = false;
  bool leads = false;  // the run pauses after each step for its commands, and shows no progress
  bool shows_completions = true;
  bool wants_checkpoints = false;      // an interrupted run leaves a checkpoint-N too
  std::optional<int64_t> resume_step;  // the checkpoint to go on from; unset: the newest
  int64_t prompts_per_call = 1;        // of its rewards
  int64_t eval_prompts_per_call = 1;
};

enum class RunMode : uint8_t { kTrain, kEvaluate, kServe };

/// What a command will do. A Config is what the user wrote. A plan begins as a copy of it, settles
/// the keys that were left open, and adds what is not a key. A run stores the settled keys and
/// sends them to its processes, so that neither a resume nor a rank chooses again.
struct RunPlan : Config {
  RunMode mode = RunMode::kTrain;
  CallerOptions caller;
  int64_t updates_left_out = 0;  // by a resumed run's earlier steps that ended it inside a batch
  bool keeps_state = false;      // this and the next two are comm::Prepared's
  bool scores_in_order = false;
  int64_t longest_demonstration = 0;
  bool trains_ahead = false;  // on the first groups of a batch, while the others are sampled

  /// Whether the weights change. If not, a rank needs no masters and no optimizer.
  [[nodiscard]] bool trains() const { return mode == RunMode::kTrain; }

  /// The updates of a step, counted from 1. Only the last of a run in `updates` may have fewer.
  [[nodiscard]] int64_t updates_in(int64_t step) const;

  /// Whether a checkpoint holds its prefetched groups' scores, since scoring them again would need
  /// their environments, or change a reward's state once more.
  [[nodiscard]] bool saves_scores() const { return episodes.is_on() || keeps_state; }

  /// Whether a rank on a CPU keeps what its sampler computes, for its learner.
  [[nodiscard]] bool reuses_activations() const {
    return trains() && learner.reuse_activations && !takes_workers() &&
           kernels == policy::Kernels::kTuned && !learner.recomputes_blocks();
  }

  /// Whether `trains_ahead` would hold on a CPU.
  [[nodiscard]] bool can_train_ahead() const;

  // Training is settled in two stages, since the ranks load their weights while the data is read.

  /// `rounding` is that of the run being resumed, or else the config's. `local_shard_size` keeps a
  /// replica on one machine, if there are several.
  void settle_weights(policy::Rounding rounding, std::optional<int64_t> local_shard_size);

  /// For the keys that a resume leaves open. It may know less of its prompts' lengths than the run
  /// did as it began, so it never turns activation checkpointing off.
  void keep_memory_choices(const learner::Options& earlier);

  /// `data_steps` counts for a run in steps or epochs. One in `updates` counts from its `start`.
  void settle_work(int64_t data_steps, const Position& start, bool on_gpus);

  /// Takes what the text worker has found out about users' code.
  void settle_code(const comm::Prepared& prepared);
};

/// How the steps of a run's warm-up are trained: one update each, at a constant rate.
RunPlan plan_warmup(RunPlan plan);

/// `cohort eval` is the evaluation before a run's first step, on one rank with no workers.
RunPlan plan_evaluation(const Config& config, const CallerOptions& caller);

/// `cohort serve` has one such rank too, and no data or rewards. If the model's `context` is known,
/// at least half of it is left to the prompt.
RunPlan plan_serving(const Config& config, std::optional<int64_t> context = {});

}  // namespace cohort::run
