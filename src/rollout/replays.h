#pragma once

#include <functional>
#include <map>

#include "policy/decoder.h"
#include "rollout/scheduler.h"

namespace cohort::rollout {

/// Decoding on a GPU is hundreds of small kernels, which take longer to launch than to run. This
/// records each size of pass once, as a CUDA graph.
class Replays {
 public:
  using Pass = std::function<at::Tensor(const policy::Batch&)>;

  /// If each sequence has one token, repeats the last until the plan has one of a few sizes, and
  /// returns true. The copies write what the original writes, and are no outputs.
  static bool pad(Plan& plan);

  /// Returns pass(batch) for a padded plan. The result lasts until the next call.
  at::Tensor run(const policy::Batch& batch, const Pass& pass);

  /// Records hold the addresses of the weights and the cache, so they must go when those do. They
  /// go only all at once: see gpu::capture.
  void clear() { records_.clear(); }

 private:
  struct Record {
    policy::Batch inputs;
    at::Tensor output;
    std::function<void()> replay;
  };

  std::map<std::pair<int64_t, int64_t>, Record> records_;  // by rows and bound on the keys
};

}  // namespace cohort::rollout
