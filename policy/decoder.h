#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <span>
#include <vector>

#include "policy/batch.h"
#include "policy/block/block.h"
#include "policy/model/model_config.h"
#include "policy/ops/cpu/cpu_ops.h"
#include "policy/ops/ops.h"
#include "policy/weights.h"

namespace cohort::policy {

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

  /// Returns weights that are yet to be bound.
  [[nodiscard]] ModelWeights make_weights() const;

  /// Builds a Batch on the device. `keys` says whether the segments attend to the batch's own rows
  /// (training) or to a KV cache (sampling). Layers with a window or a recurrence may have other
  /// slots of a cache, which `windowed` and `recurrent` then give. Of the segments' `sequences`,
  /// only the images are read.
  [[nodiscard]] Batch make_batch(std::span<const int32_t> ids, const std::vector<Segment>& segments,
                                 std::span<const int32_t> outputs, KeyLocation keys,
                                 const std::vector<Segment>& windowed = {},
                                 const std::vector<Segment>& recurrent = {},
                                 std::span<const Sequence> sequences = {}) const;

  /// Makes a batch's tokens take these experts: ModelConfig::experts_per_token() bytes for each.
  /// Throws if they do not fit the model.
  void replay_experts(Batch& batch, std::span<const uint8_t> experts) const;

  [[nodiscard]] LayerCache make_cache(size_t layer, int64_t slots) const {
    return config_.layers[layer].mixer->make_cache(*ops_, slots);
  }

  /// Returns the first block's input, with no autograd graph.
  [[nodiscard]] Stream embed(const UnitWeights& root, const Batch& batch) const;

  /// Adds to the gradients of the root's weights. `embedded` is embed()'s result, with the
  /// gradients of its tensors.
  void embed_backward(const UnitWeights& root, const Batch& batch, const Stream& embedded) const;

  /// Runs one transformer block.
  [[nodiscard]] Stream block(const UnitWeights& weights, const Batch& batch, Stream stream,
                             const Caches& caches = {}) const;

  /// Runs embed() and all blocks, for a caller that holds all the weights at once.
  [[nodiscard]] Stream forward(const ModelWeights& weights, const Batch& batch,
                               std::span<const LayerCache> cache = {}) const;

  /// Returns [outputs]: the log-prob that `targets[i]` follows the row `batch.outputs[i]`. Only a
  /// batch that reuses activations has `known` ones.
  [[nodiscard]] at::Tensor logprobs(const UnitWeights& root, const Batch& batch,
                                    const at::Tensor& hidden, const at::Tensor& targets,
                                    const KnownLogprobs& known = {}) const;

  /// Returns [outputs]: the entropy of the next token at each row of `batch.outputs`.
  [[nodiscard]] at::Tensor entropies(const UnitWeights& root, const Batch& batch,
                                     const at::Tensor& hidden) const;

  /// Returns the distribution of the next token at each row of `batch.outputs`.
  [[nodiscard]] Distribution next_token(const UnitWeights& root, const Batch& batch,
                                        const at::Tensor& hidden) const;

 private:
  /// Layers whose attention has the same shape and RoPE share a Batch::Context.
  struct ContextKind {
    AttentionShape shape;
    RopeConfig rope;
    bool sees_whole_images;

    bool operator==(const ContextKind&) const = default;
  };

  [[nodiscard]] Rotations rotations_at(size_t context, const at::Tensor& positions,
                                       const Positions& on_host) const;
  /// The rounded scale of an embedding.
  [[nodiscard]] double embedding_scale(double scale) const;
  [[nodiscard]] at::Tensor layer_inputs(const UnitWeights& root, const at::Tensor& hidden,
                                        const at::Tensor& looked_up) const;
  [[nodiscard]] const Weight& head_of(const UnitWeights& root) const;
  [[nodiscard]] at::Tensor head_input(const UnitWeights& root, const Batch& batch,
                                      const at::Tensor& hidden) const;

  ModelConfig config_;
  std::shared_ptr<const Ops> ops_;
  HeadOptions head_;
  double embedding_scale_;
  double layer_embedding_scale_;
  int64_t taps_ = 0;  // of the recurrences' convolution, or 0 without any
  std::vector<LayerPlan> layers_;
  std::vector<ContextKind> kinds_;
  mutable std::vector<Rotations> tables_;  // by kind; they grow with the longest sequence
};

}  // namespace cohort::policy
