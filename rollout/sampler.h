#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include "comm/protocol/training.h"
#include "comm/protocol/trajectory.h"
#include "policy/decoder.h"
#include "rollout/cuda_graph_cache.h"
#include "rollout/kv_cache.h"
#include "rollout/options.h"
#include "rollout/scheduler.h"

namespace cohort::rollout {

/// The generation engine: it runs the scheduler's plans through the decoder and samples tokens.
/// Prompts and weights may arrive between any two forward passes. By default the KV cache exists
/// only while there are sequences, so a learner on the same device can use that memory in between.
class Sampler {
 public:
  /// Seconds spent in all forward passes so far. A pass that computes more than one token of any
  /// sequence or prompt counts as prefill.
  struct Timings {
    double prefill = 0;
    double decode = 0;
  };

  /// What one pass has finished.
  struct Finished {
    std::vector<comm::Group> groups;  // of a comm::Sample
    std::vector<Turn> turns;          // of a comm::SampleTurn
  };

  Sampler(policy::Decoder decoder, const Options& options, StopRule stop_rule, uint64_t seed);

  /// Never samples these tokens. Like top-k, this leaves the log-probs of the others as they are.
  void suppress(const std::vector<int32_t>& ids);

  /// Keeps the KV cache between batches, and with it the CUDA graphs. It suits a process that has
  /// its GPU to itself.
  void keep_cache() { keeps_cache_ = true; }

  /// From now on, keeps what it computes for training in the store, which must outlive it. Call it
  /// before load().
  void keep_activations_in(policy::ActivationStore& store) { store_ = &store; }

  /// Runs only about as many sequences at once as that store holds, for a learner that trains on
  /// each group before the store has lost it.
  void pace_by_store();

  /// Replaces the weights of one of policy::unit_layouts(). The KV cache of unfinished sequences is
  /// then recomputed. The buffers are flat, and undefined where they are unchanged. A later call
  /// may overwrite them.
  void load(int64_t version, size_t unit, std::span<const at::Tensor> buffers);

  /// Queues a whole group for each of the request's prompts. Every unit must hold the version of
  /// the weights that it names.
  void add(const comm::Sample& request);

  /// Queues one turn of one sequence, which can then be continued, as Scheduler::add() describes.
  /// The turn ends where the KV cache does, and has no ids if even the request's do not fit.
  void add(const comm::SampleTurn& request);
  /// Frees the keys of a group that has had its last turn.
  void forget(int64_t group);

  [[nodiscard]] bool idle() const { return scheduler_.idle() && refused_.empty(); }
  [[nodiscard]] Timings seconds() const { return seconds_; }
  [[nodiscard]] int64_t cache_bytes() const { return cache_.bytes(); }
  /// The ids that all passes so far have computed, counting any that were computed again.
  [[nodiscard]] int64_t computed_tokens() const { return computed_tokens_; }

  /// The members of the unfinished groups, plus as many as could start beside them.
  [[nodiscard]] comm::Capacity capacity() const;

  /// Makes one forward pass.
  Finished run_pass();

 private:
  struct OpenGroup {
    comm::Group group;
    int32_t unfinished;  // members that have not ended
  };

  /// The version of the weights. Throws unless all units hold the same one.
  [[nodiscard]] int64_t loaded_version() const;

  /// Sets the scheduler's limits from the memory that is free now.
  void update_limits();
  void free_unused_cache();

  [[nodiscard]] PassOutput forward(const policy::Batch& batch) const;
  [[nodiscard]] std::optional<policy::Reuse> reuse_for(
      const Plan& plan, std::span<const policy::Sequence> sequences) const;
  void suppress_in(const policy::Distribution& next, const Plan& plan) const;
  std::vector<Token> run(Plan& plan);
  Finished collect(std::vector<Turn> turns);

  policy::Decoder decoder_;
  Options options_;
  uint64_t seed_;
  at::Tensor suppressed_;  // ids, or undefined
  policy::ModelWeights weights_;
  std::vector<int64_t> versions_;  // by unit
  Scheduler scheduler_;
  std::map<int64_t, OpenGroup> groups_;
  std::map<int64_t, int32_t> playing_;  // the members of each group that comes turn by turn
  std::vector<Turn> refused_;           // which the next pass returns
  comm::Prompt last_prompt_;            // the best guess of what the next one is like
  KvCache cache_;
  bool keeps_cache_ = false;
  CudaGraphCache graphs_;
  policy::ActivationStore* store_ = nullptr;
  bool is_paced_ = false;
  int64_t training_completions_ = 0;  // this and the next are of the groups that have ended
  int64_t training_tokens_ = 0;
  Timings seconds_;
  int64_t computed_tokens_ = 0;
};

}  // namespace cohort::rollout
