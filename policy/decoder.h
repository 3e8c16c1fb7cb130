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
  /// What attention needs in the layers that have one window and one RoPE.
  struct Context {
    Segments segments;  // which tokens form a sequence, and which keys each attends to
    Rotations rotations;
  };

  at::Tensor ids;  // [tokens], int64
  std::vector<Context> contexts;
  at::Tensor outputs;  // int64: the rows at which the LM head predicts the next token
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
  /// (training) or to a KV cache (sampling). Layers with a window may keep their keys in other
  /// slots of a cache, which `windowed` then gives.
  [[nodiscard]] Batch make_batch(std::span<const int32_t> ids, const std::vector<Segment>& segments,
                                 std::span<const int32_t> outputs, KeyLocation keys,
                                 const std::vector<Segment>& windowed = {}) const;

  /// Returns the residual stream: [tokens, hidden], fp32.
  [[nodiscard]] at::Tensor embed(const UnitWeights& root, const Batch& batch) const;

  /// Adds `grad`, the gradient of embed()'s result, to the embedding's gradient if it trains.
  void embed_backward(const UnitWeights& root, const Batch& batch, const at::Tensor& grad) const;

  /// Runs one transformer block on the residual stream. With a cache, the batch's keys and values
  /// are stored in it and earlier ones are read from it.
  [[nodiscard]] at::Tensor block(size_t layer, const UnitWeights& weights, const Batch& batch,
                                 const at::Tensor& hidden, const KeyValues* cache = nullptr) const;

  /// The three parts of block(), for a caller that adds keys and values of its own.
  [[nodiscard]] Qkv before_attention(size_t layer, const UnitWeights& weights, const Batch& batch,
                                     const at::Tensor& hidden) const;
  [[nodiscard]] at::Tensor attention(size_t layer, const Batch& batch, const Qkv& qkv) const;
  [[nodiscard]] at::Tensor after_attention(size_t layer, const UnitWeights& weights,
                                           const at::Tensor& hidden,
                                           const at::Tensor& attended) const;

  /// Joins the LoRA factors of each stack into one A and one block-diagonal B, so that a stack's
  /// adapters take two matmuls and no other kernel. The weights then serve only the forward pass.
  void fuse_adapters(size_t layer, UnitWeights& weights) const;

  /// Returns [outputs]: the log-prob that `targets[i]` follows the row `batch.outputs[i]`.
  [[nodiscard]] at::Tensor logprobs(const UnitWeights& root, const Batch& batch,
                                    const at::Tensor& hidden, const at::Tensor& targets) const;

  /// Returns [outputs]: the entropy of the next token at each row of `batch.outputs`.
  [[nodiscard]] at::Tensor entropies(const UnitWeights& root, const Batch& batch,
                                     const at::Tensor& hidden) const;

  /// Returns the distribution of the next token at each row of `batch.outputs`.
  [[nodiscard]] Distribution next_token(const UnitWeights& root, const Batch& batch,
                                        const at::Tensor& hidden) const;

 private:
  /// Layers whose attention has the same head size, window and RoPE share a Batch::Context.
  struct ContextKind {
    int64_t head_dim;
    int32_t window;
    RopeConfig rope;

    bool operator==(const ContextKind&) const = default;
  };
  struct Layer {
    BlockStacks stacks;
    size_t context;  // an index into kinds_, and into a batch's contexts
  };

  [[nodiscard]] Rotations rotations_at(size_t context, const at::Tensor& positions,
                                       int32_t last) const;
  [[nodiscard]] at::Tensor norm(const at::Tensor& input, const Weight& weight) const;
  [[nodiscard]] at::Tensor project(const UnitWeights& weights, const Stack& stack,
                                   const Weight& bias, const at::Tensor& input) const;
  [[nodiscard]] std::pair<at::Tensor, QkvSteps> project_qkv(size_t layer,
                                                            const UnitWeights& weights,
                                                            const Batch& batch,
                                                            const at::Tensor& hidden) const;
  [[nodiscard]] at::Tensor attend(size_t layer, const UnitWeights& weights, const Batch& batch,
                                  const at::Tensor& hidden, const KeyValues* cache) const;

  ModelConfig config_;
  std::shared_ptr<const Ops> ops_;
  HeadOptions head_;
  double embedding_scale_;
  std::vector<Layer> layers_;
  std::vector<ContextKind> kinds_;
  mutable std::vector<Rotations>
      tables_;  // by kind and position; they grow with the longest sequence
};

}  // namespace cohort::policy
