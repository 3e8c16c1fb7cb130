#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <span>
#include <vector>

#include "policy/model_config.h"
#include "policy/ops/ops.h"
#include "policy/weights.h"

namespace cohort::policy {

/// Packed tokens with no padding.
struct Batch {
  at::Tensor ids;  // [tokens], int64
  Segments segments;
  at::Tensor rotations;  // [tokens, head_dim]
  at::Tensor outputs;    // int64: the tokens whose successors the head predicts
};

/// The one decoder that samples and trains. It owns no weights, and callers go block by block.
/// While autograd records, the weights must outlive the backward pass.
class Decoder {
 public:
  Decoder(ModelConfig config, std::shared_ptr<const Ops> ops, HeadOptions head);

  [[nodiscard]] const ModelConfig& config() const { return config_; }
  [[nodiscard]] const Ops& ops() const { return *ops_; }

  [[nodiscard]] Batch make_batch(std::span<const int32_t> ids, std::vector<Segment> segments,
                                 std::span<const int32_t> outputs, Keys keys) const;

  /// Returns the residual stream: [tokens, hidden], fp32.
  [[nodiscard]] static at::Tensor embed(const UnitWeights& root, const Batch& batch);
  static void embed_backward(const UnitWeights& root, const Batch& batch, const at::Tensor& grad);

  /// With a cache, the batch's keys and values are stored in it and earlier ones are read from it.
  [[nodiscard]] at::Tensor block(const UnitWeights& weights, const Batch& batch,
                                 const at::Tensor& hidden, const KeyValues* cache = nullptr) const;

  /// Returns [outputs]: the log-prob of each target after the batch's output of the same index.
  [[nodiscard]] at::Tensor logprobs(const UnitWeights& root, const Batch& batch,
                                    const at::Tensor& hidden, const at::Tensor& targets) const;

  /// Returns the whole distribution after each of the batch's outputs.
  [[nodiscard]] Distribution next_token(const UnitWeights& root, const Batch& batch,
                                        const at::Tensor& hidden) const;

 private:
  /// Projections of one input that take one matmul.
  struct Stack {
    Role weight;
    Role bias;
    size_t first_projection;       // in kProjections
    std::vector<int64_t> outputs;  // of each
  };

  [[nodiscard]] at::Tensor rotations_at(std::span<const int32_t> positions) const;
  [[nodiscard]] at::Tensor norm(const at::Tensor& input, const Weight& weight) const;
  [[nodiscard]] at::Tensor project(const UnitWeights& weights, const Stack& stack,
                                   const at::Tensor& input) const;
  [[nodiscard]] at::Tensor attend(const UnitWeights& weights, const Batch& batch,
                                  const at::Tensor& input, const KeyValues* cache) const;

  ModelConfig config_;
  std::shared_ptr<const Ops> ops_;
  HeadOptions head_;
  mutable at::Tensor rotations_;  // by position; it grows with the longest sequence so far
};

}  // namespace cohort::policy
