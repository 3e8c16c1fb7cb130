#pragma once

#include <map>
#include <optional>

#include "comm/messages.h"
#include "learner/model.h"
#include "learner/optimizer.h"
#include "learner/options.h"
#include "learner/packing.h"

namespace cohort::learner {

/// One rank's part in turning scored groups into updates of the policy.
class Learner {
 public:
  /// In all calls of train() so far.
  struct Seconds {
    double forward = 0;
    double backward = 0;
  };

  Learner(const policy::Decoder& decoder, const policy::ModelFiles& files, const comm::Mesh& mesh,
          const Options& options);

  /// Leaves this rank's shard of a minibatch's gradient in the buffers. All ranks call it.
  [[nodiscard]] comm::Trained train(const comm::Train& request, const Pulse& pulse);

  /// Keeps lp_old of a minibatch that will be trained on after other updates. All ranks call it.
  void observe(const comm::Train& request, const Pulse& pulse);

  /// Whether the policy gives finite log-probs to two or more ids. All shards call it.
  [[nodiscard]] bool is_finite_on(const comm::TokenIds& ids, const Pulse& pulse) const;

  [[nodiscard]] const Model& model() const { return policy_; }
  [[nodiscard]] const AdamW& optimizer() const { return optimizer_; }
  [[nodiscard]] Seconds seconds() const { return seconds_; }

 private:
  [[nodiscard]] Pass::Input input_of(const MicroBatch& micro_batch) const;

  policy::Decoder decoder_;
  Options options_;
  Model policy_;
  std::optional<Model> reference_;  // the policy that the run began with
  AdamW optimizer_;
  std::map<std::pair<int64_t, int64_t>, at::Tensor> old_logprobs_;  // by minibatch and pass
  Seconds seconds_;
};

}  // namespace cohort::learner
