#pragma once

#include <cstdint>
#include <deque>
#include <span>
#include <vector>

#include "comm/messages.h"
#include "policy/decoder.h"
#include "rollout/options.h"
#include "rollout/replays.h"
#include "rollout/scheduler.h"

namespace cohort::rollout {

/// Runs the scheduler's plans through the decoder. Prompts and weights may come between any two
/// passes. The KV cache lives only while there is work, so a rank's learner has its memory then.
class Sampler {
 public:
  /// In all passes so far. One with any prompt or refill is a prefill.
  struct Seconds {
    double prefill = 0;
    double decode = 0;
  };

  Sampler(policy::Decoder decoder, const Options& options, comm::TokenIds eos_ids, uint64_t seed);

  /// Replaces one unit's weights, and all that was derived from the old ones: unfinished sequences
  /// get their keys and values anew. The buffers are flat, and undefined where they are unchanged.
  void load(int64_t version, size_t unit, std::span<const at::Tensor> buffers);

  void add(const comm::Sample& request);
  [[nodiscard]] bool idle() const { return scheduler_.idle(); }
  [[nodiscard]] Seconds seconds() const { return seconds_; }

  /// Makes one forward pass, and returns the groups that it finished.
  std::vector<comm::Group> step();

 private:
  [[nodiscard]] int64_t whole_version() const;
  void fit_cache();
  [[nodiscard]] at::Tensor forward(const policy::Batch& batch) const;
  [[nodiscard]] policy::Batch batch_of(const Plan& plan) const;
  policy::Distribution predict(Plan& plan);
  [[nodiscard]] std::vector<Token> draw(const Plan& plan, const policy::Distribution& next) const;

  policy::Decoder decoder_;
  Options options_;
  uint64_t seed_;
  std::vector<policy::UnitLayout> layouts_;  // the root, then the blocks
  std::vector<policy::UnitWeights> units_;
  std::vector<int64_t> versions_;  // by unit
  Scheduler scheduler_;
  std::vector<policy::KeyValues> cache_;  // by layer
  bool cache_is_stale_ = false;
  std::deque<Plan> refill_;
  Replays replays_;
  Seconds seconds_;
};

}  // namespace cohort::rollout
