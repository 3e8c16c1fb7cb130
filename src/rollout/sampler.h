#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "comm/messages.h"
#include "comm/weight_sync.h"
#include "policy/decoder.h"
#include "rollout/options.h"
#include "rollout/scheduler.h"

namespace cohort::rollout {

/// Runs the scheduler's plans through the decoder.
class Sampler {
 public:
  Sampler(policy::Decoder decoder, const Options& options, comm::TokenIds eos_ids, uint64_t seed);

  /// Replaces one unit's weights, and all that was derived from the old ones.
  void load(const comm::Bucket& bucket);

  /// Calls `after_pass` after each forward pass, with the groups that it finished. The KV cache
  /// lives only for this call, so the learner has its memory in between.
  void sample(const comm::Sample& request,
              const std::function<void(std::vector<comm::Group>)>& after_pass) const;

 private:
  [[nodiscard]] int32_t cache_slots(const std::vector<comm::Prompt>& prompts) const;
  [[nodiscard]] std::vector<Token> run(const Plan& plan,
                                       const std::vector<policy::KeyValues>& cache) const;

  policy::Decoder decoder_;
  Options options_;
  comm::TokenIds eos_ids_;
  uint64_t seed_;
  std::vector<policy::UnitLayout> layouts_;  // the root, then the blocks
  std::vector<policy::UnitWeights> units_;
  std::vector<int64_t> versions_;  // by unit
};

}  // namespace cohort::rollout
