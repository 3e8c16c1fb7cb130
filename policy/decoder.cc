#include "policy/decoder.h"

#include <ATen/ops/block_diag.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>

#include <bit>
#include <numeric>
#include <utility>

#include "policy/upload.h"

namespace cohort::policy {
namespace {

const Weight kNoBias;

}  // namespace

using enum WeightRole;

Decoder::Decoder(ModelConfig config, std::shared_ptr<const Ops> ops, HeadOptions head)
    : config_(std::move(config)), ops_(std::move(ops)), head_(head) {
  const int64_t keys = config_.kv_heads * config_.head_dim;
  qkv_ = {kQkv, 0, {config_.heads * config_.head_dim, keys, keys}};
  output_ = {kOutput, 3, {config_.hidden_size}};
  gate_up_ = {kGateUp, 4, {config_.intermediate_size, config_.intermediate_size}};
  down_ = {kDown, 6, {config_.hidden_size}};
}

Batch Decoder::make_batch(std::span<const int32_t> ids, std::vector<Segment> segments,
                          std::span<const int32_t> outputs, KeyLocation keys) const {
  std::vector<int32_t> positions(ids.size());
  for (const Segment& segment : segments) {
    if (segment.is_padding()) continue;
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

void Decoder::fuse_adapters(UnitWeights& weights) const {
  for (const Stack& stack : {qkv_, output_, gate_up_, down_}) {
    std::vector<at::Tensor> all_a;
    std::vector<at::Tensor> all_b;
    for (size_t part = 0; part < stack.outputs.size(); ++part) {
      const size_t projection = stack.first_projection + part;
      if (const at::Tensor& a = weights[factor_role(projection, LoraFactor::kA)].value;
          a.defined()) {
        all_a.push_back(a);
        all_b.push_back(weights[factor_role(projection, LoraFactor::kB)].value);
      } else {  // its rows of B are all zeros
        all_b.push_back(
            at::empty({stack.outputs[part], 0}, at::device(ops_->device()).dtype(ops_->dtype())));
      }
    }
    if (all_a.empty()) continue;
    weights[fused_factor_role(stack.first_projection, LoraFactor::kA)] = {at::cat(all_a)};
    weights[fused_factor_role(stack.first_projection, LoraFactor::kB)] = {at::block_diag(all_b)};
  }
}

at::Tensor Decoder::project(const UnitWeights& weights, const Stack& stack, const Weight& bias,
                            const at::Tensor& input) const {
  at::Tensor output = ops_->linear(input, weights[stack.weight], bias, ops_->block_operands());
  if (config_.lora.rank == 0) return output;

  // LoRA's factors are not merged into the matrix, whose rounding would erase their small update.
  const at::Tensor& fused_a =
      weights[fused_factor_role(stack.first_projection, LoraFactor::kA)].value;
  const at::Tensor& fused_b =
      weights[fused_factor_role(stack.first_projection, LoraFactor::kB)].value;
  if (fused_a.defined())
    return output.addmm_(input.mm(fused_a.t()), fused_b.t(), /*beta=*/1, config_.lora.scale());
  std::vector<at::Tensor> parts = output.split_with_sizes(stack.outputs, 1);
  for (size_t part = 0; part < parts.size(); ++part) {
    const size_t projection = stack.first_projection + part;
    if (!weights[factor_role(projection, LoraFactor::kA)].value.defined()) continue;
    at::Tensor update = input;
    for (const LoraFactor factor : {LoraFactor::kA, LoraFactor::kB}) {
      update = ops_->linear(update, weights[factor_role(projection, factor)], kNoBias,
                            OperandFormat::kPlain);
    }
    // Multiply and add separately. ATen's add(alpha) uses a fused multiply-add for only some
    // elements, so a token's result would depend on its place in the batch.
    parts[part] = parts[part].add(update.mul(config_.lora.scale()));
  }
  return at::cat(parts, 1);
}

std::pair<at::Tensor, QkvSteps> Decoder::project_qkv(const UnitWeights& weights, const Batch& batch,
                                                     const at::Tensor& hidden) const {
  // A CPU's matmul adds the bias for free. On a GPU it shares a kernel with the later steps.
  const bool on_cpu = ops_->device().is_cpu();
  return {project(weights, qkv_, on_cpu ? weights[kQkvBias] : kNoBias,
                  norm(hidden, weights[kAttentionNorm])),
          {on_cpu ? kNoBias : weights[kQkvBias], weights[kQueryNorm], weights[kKeyNorm],
           config_.rms_norm_eps, batch.rotations, config_.kv_heads}};
}

Qkv Decoder::before_attention(const UnitWeights& weights, const Batch& batch,
                              const at::Tensor& hidden) const {
  const auto [projected, steps] = project_qkv(weights, batch, hidden);
  return ops_->qkv_of(projected, steps);
}

at::Tensor Decoder::attend(const UnitWeights& weights, const Batch& batch, const at::Tensor& hidden,
                           const KeyValues* cache) const {
  if (cache == nullptr)
    return ops_->attention(before_attention(weights, batch, hidden), batch.segments);
  const auto [projected, steps] = project_qkv(weights, batch, hidden);
  return ops_->cached_attention(projected, steps, batch.segments, *cache);
}

at::Tensor Decoder::after_attention(const UnitWeights& weights, const at::Tensor& hidden,
                                    const at::Tensor& attended) const {
  const auto [sum, normed] = ops_->add_and_norm(
      hidden, project(weights, output_, weights[kOutputBias], attended.flatten(1)),
      weights[kMlpNorm], config_.rms_norm_eps);
  const at::Tensor inner = ops_->swiglu(project(weights, gate_up_, weights[kGateUpBias], normed));
  return sum.add(project(weights, down_, weights[kDownBias], inner));
}

at::Tensor Decoder::block(const UnitWeights& weights, const Batch& batch, const at::Tensor& hidden,
                          const KeyValues* cache) const {
  return after_attention(weights, hidden, attend(weights, batch, hidden, cache));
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
