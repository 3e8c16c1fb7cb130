#include "policy/decoder.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/tensor.h>

#include <bit>
#include <numeric>
#include <utility>

#include "policy/upload.h"

namespace cohort::policy {

using enum WeightRole;

Decoder::Decoder(ModelConfig config, std::shared_ptr<const Ops> ops, HeadOptions head)
    : config_(std::move(config)), ops_(std::move(ops)), head_(head) {}

Batch Decoder::make_batch(std::span<const int32_t> ids, std::vector<Segment> segments,
                          std::span<const int32_t> outputs, KeyLocation keys) const {
  std::vector<int32_t> positions(ids.size());
  for (const Segment& segment : segments) {
    for (int32_t token = 0; token < segment.tokens.length; ++token) {
      positions[segment.tokens.begin + token] = segment.first_position() + token;
    }
  }
  return {index_tensor(ids, ops_->device()), ops_->describe(std::move(segments), keys),
          rotations_at(positions), index_tensor(outputs, ops_->device())};
}

at::Tensor Decoder::rotations_at(std::span<const int32_t> positions) const {
  const int32_t last = std::ranges::max(positions);
  if (!rotations_.defined() || last >= rotations_.size(0)) {
    std::vector<int32_t> all(std::bit_ceil(last + 1U));
    std::iota(all.begin(), all.end(), 0);
    const at::Tensor table = at::tensor(rotations(config_.rope, config_.head_dim, all));
    rotations_ = upload(table.view({-1, config_.head_dim}), ops_->device());
  }
  return rotations_.index_select(0, index_tensor(positions, ops_->device()));
}

at::Tensor Decoder::embed(const UnitWeights& root, const Batch& batch) {
  return root[kEmbedding].value.index_select(0, batch.ids).to(at::kFloat);
}

void Decoder::embed_backward(const UnitWeights& root, const Batch& batch, const at::Tensor& grad) {
  if (root[kEmbedding].grad.defined()) root[kEmbedding].grad.index_add_(0, batch.ids, grad);
}

at::Tensor Decoder::norm(const at::Tensor& input, const Weight& weight) const {
  return ops_->rms_norm(input, weight, config_.rms_norm_eps);
}

at::Tensor Decoder::project(const UnitWeights& weights, const Stack& stack,
                            const at::Tensor& input) const {
  at::Tensor output =
      ops_->linear(input, weights[stack.weight], weights[stack.bias], ops_->block_operands());
  if (config_.lora.rank == 0) return output;

  // LoRA's factors are not merged into the matrix, whose rounding would erase their small update.
  static const Weight no_bias;
  std::vector<at::Tensor> parts = output.split_with_sizes(stack.outputs, 1);
  for (size_t part = 0; part < parts.size(); ++part) {
    const size_t projection = stack.first_projection + part;
    if (!weights[factor_role(projection, LoraFactor::kA)].value.defined()) continue;
    at::Tensor update = input;
    for (const LoraFactor factor : {LoraFactor::kA, LoraFactor::kB}) {
      update = ops_->linear(update, weights[factor_role(projection, factor)], no_bias,
                            OperandFormat::kPlain);
    }
    // Multiply and add separately. ATen's add(alpha) uses a fused multiply-add for only some
    // elements, so a token's result would depend on its place in the batch.
    parts[part] = parts[part].add(update.mul(config_.lora.scale()));
  }
  return at::cat(parts, 1);
}

at::Tensor Decoder::attend(const UnitWeights& weights, const Batch& batch, const at::Tensor& input,
                           const Attention& attention) const {
  const int64_t queries = config_.heads * config_.head_dim;
  const int64_t keys = config_.kv_heads * config_.head_dim;
  const auto qkv = project(weights, {kQkv, kQkvBias, 0, {queries, keys, keys}}, input)
                       .view({input.size(0), -1, config_.head_dim})
                       .split_with_sizes({config_.heads, config_.kv_heads, config_.kv_heads}, 1);
  const auto rotate = [&](const at::Tensor& heads, WeightRole norm_role) {
    return ops_->rope(config_.qk_norm ? norm(heads, weights[norm_role]) : heads, batch.rotations);
  };
  const Qkv rotated{rotate(qkv[0], kQueryNorm), rotate(qkv[1], kKeyNorm), qkv[2]};
  return project(weights, {kOutput, kOutputBias, 3, {config_.hidden_size}},
                 attention(rotated).flatten(1));
}

at::Tensor Decoder::block(const UnitWeights& weights, const Batch& batch, const at::Tensor& hidden,
                          const KeyValues* cache) const {
  return block(weights, batch, hidden, [&](const Qkv& qkv) {
    return cache != nullptr ? ops_->cached_attention(qkv, batch.segments, *cache)
                            : ops_->attention(qkv, batch.segments);
  });
}

at::Tensor Decoder::block(const UnitWeights& weights, const Batch& batch, const at::Tensor& hidden,
                          const Attention& attention) const {
  const at::Tensor attended =
      hidden.add(attend(weights, batch, norm(hidden, weights[kAttentionNorm]), attention));
  const int64_t inner = config_.intermediate_size;
  const at::Tensor gate_up = project(weights, {kGateUp, kGateUpBias, 4, {inner, inner}},
                                     norm(attended, weights[kMlpNorm]));
  return attended.add(
      project(weights, {kDown, kDownBias, 6, {config_.hidden_size}}, ops_->swiglu(gate_up)));
}

at::Tensor Decoder::logprobs(const UnitWeights& root, const Batch& batch, const at::Tensor& hidden,
                             const at::Tensor& targets) const {
  return ops_->logprobs(norm(hidden.index_select(0, batch.outputs), root[kFinalNorm]),
                        root[root.head_role()], head_, targets);
}

Distribution Decoder::next_token(const UnitWeights& root, const Batch& batch,
                                 const at::Tensor& hidden) const {
  return ops_->distribution(norm(hidden.index_select(0, batch.outputs), root[kFinalNorm]),
                            root[root.head_role()], head_);
}

}  // namespace cohort::policy
