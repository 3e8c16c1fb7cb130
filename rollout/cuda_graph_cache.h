#pragma once

#include <functional>
#include <map>

#include "policy/decoder.h"
#include "rollout/plan.h"

namespace cohort::rollout {

/// What the sampler needs of a forward pass.
struct PassOutput {
  at::Tensor hidden;
  at::Tensor experts;  // [tokens, ModelConfig::experts_per_token()], bytes; undefined without any
};

/// Decoding on a GPU is hundreds of small kernels, which take longer to launch than to run. This
/// cache captures the forward pass as a CUDA graph, once for each size of batch.
class CudaGraphCache {
 public:
  using Pass = std::function<PassOutput(const policy::Batch&)>;

  /// Pads a decode-only plan (one token for each sequence, and no prompt's), so that a few graphs
  /// serve all batch sizes. From 64 rows up, less than an eighth is padding. Returns false, and
  /// changes nothing, for any other plan.
  static bool pad(Plan& plan);

  /// Returns pass(batch) for the batch of a padded plan. The result is valid until the next call.
  PassOutput run(const policy::Batch& batch, const Pass& pass);

  [[nodiscard]] bool empty() const { return graphs_.empty(); }

  /// Destroys all graphs. Call it when the KV cache moves, since graphs hold its addresses, and
  /// those of the weights. There is no way to destroy just one, as that would invalidate the
  /// others.
  void clear() { graphs_.clear(); }

 private:
  struct Graph {
    policy::Batch inputs;  // the tensors that the graph reads; each new batch is copied into them
    PassOutput output;
    std::function<void()> launch;
  };

  std::map<std::vector<int64_t>, Graph> graphs_;  // by rows and each Segments::max_keys
};

}  // namespace cohort::rollout
