#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <span>
#include <vector>

#include "policy/model/model_config.h"
#include "policy/model/weights.h"
#include "policy/ops/ops.h"

namespace cohort::policy {

/// The input of one forward pass: the tokens of many sequences, end to end with no padding.
struct Batch {
  at::Tensor ids;        // [tokens], int64
  Segments segments;     // which tokens form a sequence, and which keys each attends to
  at::Tensor rotations;  // [tokens, head_dim]: RoPE's cosines and sines at each token's position
  at::Tensor outputs;    // int64: the rows at which the LM head predicts the next token
};

/// The transformer's forward pass, which both the sampler and the learner use. It owns no weights:
/// the caller runs embed(), block() for each layer, and then logprobs() or next_token(), and passes
/// each the weights that it needs. `root` holds the embedding, the final norm and the LM head.
///
/// While autograd is on, the UnitWeights objects must outlive the backward pass.
class Decoder {
 public:
  Decoder(ModelConfig config, std::shared_ptr<const Ops> ops, HeadOptions head);

  [[nodiscard]] const ModelConfig& config() const { return config_; }
  [[nodiscard]] const Ops& ops() const { return *ops_; }

  /// Builds a Batch on the device. `keys` says whether the segments attend to the batch's own rows
  /// (training) or to a KV cache (sampling).
  [[nodiscard]] Batch make_batch(std::span<const int32_t> ids, std::vector<Segment> segments,
                                 std::span<const int32_t> outputs, KeyLocation keys) const;

  /// Returns the residual stream: [tokens, hidden], fp32.
  [[nodiscard]] static at::Tensor embed(const UnitWeights& root, const Batch& batch);

  /// Adds `grad`, the gradient of embed()'s result, to the embedding's gradient if it trains.
  static void embed_backward(const UnitWeights& root, const Batch& batch, const at::Tensor& grad);

  /// Runs one transformer block on the residual stream. With a cache, the batch's keys and values
  /// are stored in it and earlier ones are read from it.
  [[nodiscard]] at::Tensor block(const UnitWeights& weights, const Batch& batch,
                                 const at::Tensor& hidden, const KeyValues* cache = nullptr) const;

  /// The two halves of block(), for a caller that computes the attention between them itself.
  [[nodiscard]] Qkv before_attention(const UnitWeights& weights, const Batch& batch,
                                     const at::Tensor& hidden) const;
  [[nodiscard]] at::Tensor after_attention(const UnitWeights& weights, const at::Tensor& hidden,
                                           const at::Tensor& attended) const;

  /// Joins the LoRA factors of each stack into one A and one block-diagonal B, so that a stack's
  /// adapters take two matmuls and no other kernel. The weights then serve only the forward pass.
  void fuse_adapters(UnitWeights& weights) const;

  /// Returns [outputs]: the log-prob that `targets[i]` follows the row `batch.outputs[i]`.
  [[nodiscard]] at::Tensor logprobs(const UnitWeights& root, const Batch& batch,
                                    const at::Tensor& hidden, const at::Tensor& targets) const;

  /// Returns the distribution of the next token at each row of `batch.outputs`.
  [[nodiscard]] Distribution next_token(const UnitWeights& root, const Batch& batch,
                                        const at::Tensor& hidden) const;

 private:
  /// Projections that share an input, and so are fused into one matmul, such as q, k and v.
  struct Stack {
    WeightRole weight;
    size_t first_projection;       // an index into kProjections
    std::vector<int64_t> outputs;  // the output width of each projection
  };

  [[nodiscard]] at::Tensor rotations_at(std::span<const int32_t> positions) const;
  [[nodiscard]] at::Tensor norm(const at::Tensor& input, const Weight& weight) const;
  [[nodiscard]] at::Tensor project(const UnitWeights& weights, const Stack& stack,
                                   const Weight& bias, const at::Tensor& input) const;
  [[nodiscard]] std::pair<at::Tensor, QkvSteps> project_qkv(const UnitWeights& weights,
                                                            const Batch& batch,
                                                            const at::Tensor& hidden) const;
  [[nodiscard]] at::Tensor attend(const UnitWeights& weights, const Batch& batch,
                                  const at::Tensor& hidden, const KeyValues* cache) const;

  ModelConfig config_;
  std::shared_ptr<const Ops> ops_;
  HeadOptions head_;
  Stack qkv_;
  Stack output_;
  Stack gate_up_;
  Stack down_;
  mutable at::Tensor rotations_;  // RoPE's table by position; grows with the longest sequence
};

}  // namespace cohort::policy
