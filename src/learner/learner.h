#pragma once

#include <optional>

#include "comm/messages.h"
#include "learner/model.h"
#include "learner/optimizer.h"
#include "learner/options.h"

namespace cohort::learner {

/// One rank's part in turning scored groups into updates of the policy.
class Learner {
 public:
  Learner(const policy::Decoder& decoder, const policy::ModelFiles& files, const comm::Mesh& mesh,
          const Options& options);

  /// Leaves this rank's shard of the whole batch's gradient in the buffers. All ranks call it.
  [[nodiscard]] comm::Trained train(const comm::Train& request, const Pulse& pulse) const;

  [[nodiscard]] const Model& model() const { return policy_; }
  [[nodiscard]] const AdamW& optimizer() const { return optimizer_; }

 private:
  policy::Decoder decoder_;
  Options options_;
  Model policy_;
  std::optional<Model> reference_;  // the policy that the run began with
  AdamW optimizer_;
};

}  // namespace cohort::learner
