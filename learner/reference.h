#pragma once

#include <span>
#include <vector>

#include "learner/buffer.h"
#include "learner/state_files.h"

namespace cohort::learner {

/// One rank's shard of the reference model's weights. They begin as the policy's, and share the
/// buffers that do not train.
class Reference {
 public:
  /// One that `follows` the policy has master weights, so that small moves add up.
  Reference(std::vector<Unit> policy, bool follows);

  [[nodiscard]] const std::vector<Unit>& units() const { return units_; }

  /// Moves each weight this fraction of the way to the policy's. Unless it follows, that must be 1.
  void move_to_policy(double fraction);

  /// What a checkpoint must hold, which is nothing while the model's own files have these weights.
  [[nodiscard]] std::span<const Buffer> moved() const {
    return has_moved_ ? std::span(own_) : std::span<const Buffer>();
  }

  /// Returns whether the checkpoint holds a reference.
  bool restore(const StateFiles& files);

 private:
  std::vector<Unit> units_;
  std::vector<Buffer> own_;          // with `value` as their `master`, unless it follows
  std::vector<at::Tensor> targets_;  // the policy's counterpart of each one's master
  bool follows_;
  bool has_moved_ = false;
};

}  // namespace cohort::learner
