#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <vector>

#include "policy/decoder.h"
#include "policy/model_files.h"
#include "policy/weights.h"

namespace cohort::learner {

/// One unit's parameters of one kind, flat.
struct Buffer {
  policy::BufferLayout layout;
  at::Tensor value;   // what the decoder reads: the master, rounded once per update
  at::Tensor master;  // fp32; this and `grad` are undefined in a frozen model
  at::Tensor grad;
};

enum class Training : uint8_t { kFrozen, kAllWeights };

/// The learner's parameters in units, a root and one per block, with explicit loops over them.
class Model {
 public:
  Model(policy::Decoder decoder, const policy::ModelFiles& files, Training training);

  /// Unit by unit.
  [[nodiscard]] const std::vector<Buffer>& buffers() const { return buffers_; }

  /// Brings the values up to date with the masters.
  void round_masters() const;

  /// Returns the log-probs of the targets, without a gradient.
  [[nodiscard]] at::Tensor logprobs(const policy::Batch& batch, const at::Tensor& targets) const;

  /// Adds the gradient of loss(log-probs of the targets), a scalar, to the buffers.
  void accumulate_gradient(const policy::Batch& batch, const at::Tensor& targets,
                           const std::function<at::Tensor(const at::Tensor&)>& loss) const;

 private:
  policy::Decoder decoder_;
  std::vector<Buffer> buffers_;
  policy::UnitWeights root_;
  std::vector<policy::UnitWeights> blocks_;
};

}  // namespace cohort::learner
