#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <optional>
#include <span>
#include <vector>

#include "policy/activation_store.h"
#include "policy/images.h"
#include "policy/mixers/mixer.h"
#include "policy/ops/ops.h"

/// What a forward pass is given, and what it carries from block to block.
namespace cohort::policy {

/// What a forward pass is for. Both kinds of sampling pass run over a cache.
enum class Mode : uint8_t {
  kTraining,
  kPrefill,
  kDecoding,  // it has one token for each sequence
};

/// What the routers' balancing loss needs of a pass. One pass counts the loads, and once all
/// tokens' are known, another adds the gradient.
struct Balance {
  at::Tensor copies;  // [tokens, 1], fp32: how often each row counts
  at::Tensor
      unrouted;  // int64: the rows that choose their own experts, whatever Batch::experts has
  /// [2, experts], fp64: each one's tokens, and the sum of its probabilities. If it is defined,
  /// each layer adds to it.
  at::Tensor loads;
  at::Tensor gradient;  // [experts]: otherwise, that of a token's probabilities
};

/// The input of one forward pass: the tokens of many sequences, end to end with no padding.
struct Batch {
  /// What attention needs in the layers that have one shape and one RoPE.
  struct Context {
    Segments segments;  // which tokens form a sequence, and which keys each attends to
    Rotations rotations;
  };

  at::Tensor ids;  // [tokens], int64
  std::vector<Context> contexts;
  at::Tensor outputs;       // int64: the rows at which the LM head predicts the next token
  Recurrences recurrences;  // empty unless a layer has one
  /// The experts that each token is to take, as [tokens, ModelConfig::experts_per_token()] bytes.
  /// If it is undefined, the routers choose.
  at::Tensor experts;
  std::optional<Reuse> reuse;  // without it, every row is computed
  Mode mode = Mode::kTraining;
  std::optional<Balance> balance;
  bool is_sampled = true;  // or else the sampler's temperature does not apply to its log-probs
  ImageRows images;        // there `ids` has the padding's
};

/// What passes from block to block. In most models that is the residual stream alone.
struct Stream {
  at::Tensor hidden;                     // [tokens, hidden], fp32
  std::vector<at::Tensor> layer_inputs;  // each layer's own embedding of the tokens
  std::map<size_t, KeyValues> shared;    // by layer: keys and values that later layers attend to
  std::vector<at::Tensor> experts;       // [tokens, active], int64: those of each layer so far

  /// The tensors that have gradients, in a fixed order.
  [[nodiscard]] std::vector<at::Tensor*> tensors() {
    std::vector<at::Tensor*> all = {&hidden};
    for (at::Tensor& input : layer_inputs) all.push_back(&input);
    for (auto& [layer, pair] : shared) all.insert(all.end(), {&pair.keys, &pair.values});
    return all;
  }
};

/// How a block's mixer reaches the tokens that are not in its batch.
struct Caches {
  std::span<const LayerCache> sampler;  // by layer; the batch is added to it

  // In training, for a prompt that is held across micro-batches.
  const LayerCache* prompt = nullptr;  // it comes before the batch's first token
  LayerCache* kept = nullptr;          // the batch is that prompt, and the mixer fills this
  bool ends_when_kept = false;         // nothing else of the block is needed
};

}  // namespace cohort::policy
