#include "policy/decoder.h"

#include <ATen/ops/block_diag.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/tensor.h>

#include <bit>
#include <utility>

#include "policy/upload.h"

namespace cohort::policy {
namespace {

const Weight kNoBias;

/// Returns values · factor in fp32, or the values themselves if the factor is 1.
at::Tensor scaled(const at::Tensor& values, double factor) {
  return factor == 1 ? values : values.to(at::kFloat).mul(factor);
}

}  // namespace

using enum WeightRole;

Decoder::Decoder(ModelConfig config, std::shared_ptr<const Ops> ops, HeadOptions head)
    : config_(std::move(config)),
      ops_(std::move(ops)),
      head_{head.vocab_size, head.temperature * config_.logit_divisor},
      embedding_scale_(at::scalar_tensor(config_.embedding_scale, config_.rounds_embedding_scale
                                                                      ? ops_->dtype()
                                                                      : at::kFloat)
                           .item<double>()) {
  for (size_t layer = 0; layer < config_.layers.size(); ++layer) {
    const AttentionConfig& attention = config_.layers[layer].attention;
    const ContextKind kind{attention.head_dim, attention.window, attention.rope};
    const size_t context = std::ranges::find(kinds_, kind) - kinds_.begin();
    if (context == kinds_.size()) kinds_.push_back(kind);
    layers_.push_back({stacks_of(config_, layer), context});
  }
  tables_.resize(kinds_.size());
}

Batch Decoder::make_batch(std::span<const int32_t> ids, const std::vector<Segment>& segments,
                          std::span<const int32_t> outputs, KeyLocation keys,
                          const std::vector<Segment>& windowed) const {
  std::vector<int32_t> positions(ids.size());
  for (const Segment& segment : segments) {
    if (segment.is_padding()) continue;
    for (int32_t token = 0; token < segment.tokens.length; ++token) {
      positions[segment.tokens.begin + token] = segment.first_position() + token;
    }
  }
  const at::Tensor on_device = index_tensor(positions, ops_->device());
  Batch batch{.ids = index_tensor(ids, ops_->device()),
              .outputs = index_tensor(outputs, ops_->device())};
  for (size_t context = 0; context < kinds_.size(); ++context) {
    const int32_t window = kinds_[context].window;
    batch.contexts.push_back(
        {ops_->describe(window > 0 && !windowed.empty() ? windowed : segments, keys, window),
         rotations_at(context, on_device, std::ranges::max(positions))});
  }
  return batch;
}

Rotations Decoder::rotations_at(size_t context, const at::Tensor& positions, int32_t last) const {
  const ContextKind& kind = kinds_[context];
  const auto rows_of = [&](at::Tensor& table, Rotated rotated) {
    if (!table.defined() || last >= table.size(0)) {
      const int64_t rows = std::bit_ceil(last + 1U);
      const at::Tensor values = at::tensor(rotations(kind.rope, kind.head_dim, rows, rotated));
      table = upload(values.view({rows, -1}), ops_->device());
    }
    return table.index_select(0, positions);
  };
  const at::Tensor key = rows_of(tables_[context].key, Rotated::kKeys);
  return {kind.rope.query_growth == 0 ? key : rows_of(tables_[context].query, Rotated::kQueries),
          key};
}

at::Tensor Decoder::embed(const UnitWeights& root, const Batch& batch) const {
  return scaled(root[kEmbedding].value.index_select(0, batch.ids).to(at::kFloat), embedding_scale_);
}

void Decoder::embed_backward(const UnitWeights& root, const Batch& batch,
                             const at::Tensor& grad) const {
  if (root[kEmbedding].grad.defined())
    root[kEmbedding].grad.index_add_(0, batch.ids, scaled(grad, embedding_scale_));
}

/// Where the block has no such norm, this only rounds to the compute dtype.
at::Tensor Decoder::norm(const at::Tensor& input, const Weight& weight) const {
  if (!weight.value.defined()) return input.to(ops_->dtype());
  return ops_->rms_norm(input, weight, config_.rms_norm_eps);
}

void Decoder::fuse_adapters(size_t layer, UnitWeights& weights) const {
  for (const Stack& stack : layers_[layer].stacks.all()) {
    std::vector<at::Tensor> all_a;
    std::vector<at::Tensor> all_b;
    for (size_t part = 0; part < stack.projections.size(); ++part) {
      const size_t projection = stack.first_projection + part;
      if (const at::Tensor& a = weights[factor_role(projection, LoraFactor::kA)].value;
          a.defined()) {
        all_a.push_back(a);
        all_b.push_back(weights[factor_role(projection, LoraFactor::kB)].value);
      } else {  // its rows of B are all zeros
        all_b.push_back(at::empty({stack.projections[part].outputs, 0},
                                  at::device(ops_->device()).dtype(ops_->dtype())));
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
  std::vector<int64_t> widths(stack.projections.size());
  std::ranges::transform(stack.projections, widths.begin(), &Projection::outputs);
  std::vector<at::Tensor> parts = output.split_with_sizes(widths, 1);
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

std::pair<at::Tensor, QkvSteps> Decoder::project_qkv(size_t layer, const UnitWeights& weights,
                                                     const Batch& batch,
                                                     const at::Tensor& hidden) const {
  const AttentionConfig& config = config_.layers[layer].attention;
  // A CPU's matmul adds the bias for free. On a GPU it shares a kernel with the later steps.
  const bool on_cpu = ops_->device().is_cpu();
  return {project(weights, layers_[layer].stacks.qkv, on_cpu ? weights[kQkvBias] : kNoBias,
                  norm(hidden, weights[kAttentionNorm])),
          {on_cpu ? kNoBias : weights[kQkvBias], weights[kQueryNorm], weights[kKeyNorm],
           config_.rms_norm_eps, batch.contexts[layers_[layer].context].rotations, config.kv_heads,
           config.head_dim}};
}

Qkv Decoder::before_attention(size_t layer, const UnitWeights& weights, const Batch& batch,
                              const at::Tensor& hidden) const {
  const auto [projected, steps] = project_qkv(layer, weights, batch, hidden);
  return ops_->qkv_of(projected, steps);
}

at::Tensor Decoder::attention(size_t layer, const Batch& batch, const Qkv& qkv) const {
  return ops_->attention(qkv, batch.contexts[layers_[layer].context].segments,
                         config_.layers[layer].attention.score_divisor);
}

at::Tensor Decoder::attend(size_t layer, const UnitWeights& weights, const Batch& batch,
                           const at::Tensor& hidden, const KeyValues* cache) const {
  if (cache == nullptr)
    return attention(layer, batch, before_attention(layer, weights, batch, hidden));
  const auto [projected, steps] = project_qkv(layer, weights, batch, hidden);
  return ops_->cached_attention(projected, steps, batch.contexts[layers_[layer].context].segments,
                                config_.layers[layer].attention.score_divisor, *cache);
}

at::Tensor Decoder::after_attention(size_t layer, const UnitWeights& weights,
                                    const at::Tensor& hidden, const at::Tensor& attended) const {
  const LayerConfig& config = config_.layers[layer];
  const BlockStacks& stacks = layers_[layer].stacks;
  const auto end_branch = [&](const at::Tensor& output, WeightRole output_norm) {
    return scaled(norm(output, weights[output_norm]), config.branch_scale);
  };
  const auto add_and_norm = [&](const at::Tensor& update, const Weight& weight) -> NormedSum {
    if (weight.value.defined())
      return ops_->add_and_norm(hidden, update, weight, config_.rms_norm_eps);
    const at::Tensor sum = hidden.add(update);
    return {sum, norm(sum, weight)};
  };

  const at::Tensor mixed =
      project(weights, stacks.output, weights[kOutputBias], attended.flatten(1));
  const auto [sum, normed] =
      add_and_norm(end_branch(mixed, kAttentionOutputNorm), weights[kMlpNorm]);
  const at::Tensor inner = ops_->glu(project(weights, stacks.gate_up, weights[kGateUpBias], normed),
                                     config.mlp.activation);
  return sum.add(
      end_branch(project(weights, stacks.down, weights[kDownBias], inner), kMlpOutputNorm));
}

at::Tensor Decoder::block(size_t layer, const UnitWeights& weights, const Batch& batch,
                          const at::Tensor& hidden, const KeyValues* cache) const {
  return after_attention(layer, weights, hidden, attend(layer, weights, batch, hidden, cache));
}

at::Tensor Decoder::logprobs(const UnitWeights& root, const Batch& batch, const at::Tensor& hidden,
                             const at::Tensor& targets) const {
  return ops_->logprobs(norm(hidden.index_select(0, batch.outputs), root[kFinalNorm]),
                        root[root.head_role()], head_, targets);
}

at::Tensor Decoder::entropies(const UnitWeights& root, const Batch& batch,
                              const at::Tensor& hidden) const {
  return ops_->entropies(norm(hidden.index_select(0, batch.outputs), root[kFinalNorm]),
                         root[root.head_role()], head_);
}

Distribution Decoder::next_token(const UnitWeights& root, const Batch& batch,
                                 const at::Tensor& hidden) const {
  return ops_->distribution(norm(hidden.index_select(0, batch.outputs), root[kFinalNorm]),
                            root[root.head_role()], head_);
}

}  // namespace cohort::policy
