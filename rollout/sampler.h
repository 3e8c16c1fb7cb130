#pragma once

#include <cstdint>
#include <deque>
#include <span>
#include <vector>

#include "comm/protocol/training.h"
#include "comm/protocol/trajectory.h"
#include "policy/decoder.h"
#include "rollout/cuda_graph_cache.h"
#include "rollout/options.h"
#include "rollout/scheduler.h"

namespace cohort::rollout {

/// The generation engine: it runs the scheduler's plans through the decoder and samples tokens.
/// Prompts and weights may arrive between any two forward passes. The KV cache exists only while
/// there is work, so a learner on the same device can use that memory in between.
class Sampler {
 public:
  /// Seconds spent in all forward passes so far. A pass that computes a prompt or refills the KV
  /// cache counts as prefill.
  struct Timings {
    double prefill = 0;
    double decode = 0;
  };

  Sampler(policy::Decoder decoder, const Options& options, comm::TokenIds eos_ids, uint64_t seed);

  /// Replaces the weights of one unit. Unit 0 is the embedding, final norm and LM head, and the
  /// blocks follow. The KV cache of unfinished sequences is then recomputed. The buffers are flat,
  /// and undefined where they are unchanged.
  void load(int64_t version, size_t unit, std::span<const at::Tensor> buffers);

  /// Queues the request's prompts. Every unit must hold the version of the weights that it names.
  void add(const comm::Sample& request);
  [[nodiscard]] bool idle() const { return scheduler_.idle(); }
  [[nodiscard]] Timings seconds() const { return seconds_; }

  /// Makes one forward pass, and returns the groups that it finished.
  std::vector<comm::Group> run_pass();

 private:
  /// The version of the weights. Throws unless all units hold the same one.
  [[nodiscard]] int64_t loaded_version() const;

  /// Grows the KV cache for the queued work, within `memory_fraction` of the free memory.
  void fit_cache();

  [[nodiscard]] at::Tensor forward(const policy::Batch& batch) const;
  [[nodiscard]] policy::Batch batch_of(const Plan& plan) const;
  policy::Distribution predict(Plan& plan);
  [[nodiscard]] std::vector<Token> sample(const Plan& plan, const policy::Distribution& next) const;

  policy::Decoder decoder_;
  Options options_;
  uint64_t seed_;
  std::vector<policy::UnitLayout> layouts_;  // the root, then the blocks
  std::vector<policy::UnitWeights> units_;
  std::vector<int64_t> versions_;  // by unit
  Scheduler scheduler_;
  std::vector<policy::KeyValues> cache_;  // by layer
  bool cache_is_stale_ = false;           // the weights changed, or the cache was reallocated
  std::deque<Plan> refill_;               // passes still to run before the KV cache is valid again
  CudaGraphCache graphs_;
  Timings seconds_;
};

}  // namespace cohort::rollout
