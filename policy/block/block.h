#pragma once

#include <ATen/core/Tensor.h>

#include "policy/batch.h"
#include "policy/model/model_config.h"
#include "policy/model/weights.h"
#include "policy/ops/ops.h"

namespace cohort::policy {

/// What the decoder works out once for each layer.
struct LayerPlan {
  BlockStacks stacks;
  size_t context = 0;        // an index into a batch's contexts, if the layer has attention
  int64_t first_expert = 0;  // its first column in a batch's experts
  bool shares_keys = false;  // a later layer attends to them
  Weight ones;               // for a norm of its values, which has no weight
};

/// One block's forward pass on one batch. block.cc has what all blocks do, and each kind of mixer,
/// and the experts, have a file of their own.
struct Block {
  const Ops& ops;
  const ModelConfig& model;
  size_t layer;
  const LayerPlan& plan;
  const UnitWeights& weights;
  const Batch& batch;
  const Neighbours& neighbours;
  const LayerConfig& config = model.layers[layer];

  /// Adds the block's branches to the stream.
  void run(Stream& stream) const;

  // The mixers return [tokens, inputs of the output projection].
  [[nodiscard]] at::Tensor attention(const at::Tensor& normed, Stream& stream) const;
  [[nodiscard]] at::Tensor delta_net(const at::Tensor& normed, const DeltaNetConfig& net) const;

  [[nodiscard]] at::Tensor mlp(const at::Tensor& normed, Stream& stream) const;
  [[nodiscard]] at::Tensor experts(const at::Tensor& normed, const ExpertsConfig& all,
                                   Stream& stream) const;

  /// Where the block has no such norm, this only rounds to the compute dtype.
  [[nodiscard]] at::Tensor norm(const at::Tensor& input, WeightRole role) const;
  /// Applies one of the block's matrices, to the rows whose output the batch cannot reuse.
  [[nodiscard]] at::Tensor linear(WeightRole role, const at::Tensor& input,
                                  const Weight& bias) const;
  /// Applies a stack of projections, with their adapters.
  [[nodiscard]] at::Tensor project(const Stack& stack, const at::Tensor& input,
                                   const Weight& bias = kNoWeight) const;
  /// Returns activation(gate) · input.
  [[nodiscard]] at::Tensor gated(const at::Tensor& input, const at::Tensor& gate,
                                 Activation activation) const;
};

/// Returns values · factor in fp32, or the values themselves if the factor is 1.
at::Tensor scaled(const at::Tensor& values, double factor);

}  // namespace cohort::policy
