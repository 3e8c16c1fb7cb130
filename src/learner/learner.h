#pragma once

#include <functional>
#include <optional>
#include <span>

#include "comm/messages.h"
#include "comm/weight_sync.h"
#include "learner/model.h"
#include "learner/optimizer.h"
#include "learner/options.h"

namespace cohort::learner {

/// Turns scored groups into updates of the policy.
class Learner {
 public:
  /// `steps` is the length of the learning rate's schedule.
  Learner(const policy::Decoder& decoder, const policy::ModelFiles& files, const Options& options,
          int64_t steps);

  /// Makes one update, unless the gradient is not finite. It stays in the buffers until the next
  /// call, clipped. `after_pass` is called after each micro-batch.
  comm::Trained train(std::span<const comm::Group> groups, const std::function<void()>& after_pass);

  [[nodiscard]] const Model& model() const { return policy_; }

  /// The policy as the decoder reads it. The tensors are the learner's own, not copies.
  [[nodiscard]] comm::WeightVersion weights(int64_t version) const;
  [[nodiscard]] policy::NamedTensors named_weights() const;

 private:
  comm::Trained accumulate_gradient(std::span<const comm::Group> groups,
                                    const std::function<void()>& after_pass) const;

  policy::Decoder decoder_;
  Options options_;
  int64_t steps_;
  Model policy_;
  std::optional<Model> reference_;
  AdamW optimizer_;
};

}  // namespace cohort::learner
