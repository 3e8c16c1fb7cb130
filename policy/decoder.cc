#include "policy/decoder.h"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros_like.h>

#include <bit>
#include <utility>

#include "policy/upload.h"

namespace cohort::policy {

using namespace root_modules;

Decoder::Decoder(ModelConfig config, std::shared_ptr<const Ops> ops, HeadOptions head)
    : config_(std::move(config)),
      ops_(std::move(ops)),
      head_{head.vocab_size, head.temperature * config_.logit_divisor, config_.logit_cap},
      embedding_scale_(embedding_scale(config_.embedding_scale)),
      layer_embedding_scale_(embedding_scale(std::sqrt(config_.layer_input_size))) {
  int64_t experts = 0;
  for (const LayerConfig& layer : config_.layers) {
    LayerPlan& plan = layers_.emplace_back(LayerPlan{.first_expert = experts});
    if (layer.experts) experts += layer.experts->active;
    if (const int64_t taps = layer.mixer->needs().taps; taps > 0 && taps_ != taps)
      TORCH_CHECK(std::exchange(taps_, taps) == 0, "All convolutions must have one width.");
    if (layer.mixer.value.type() != typeid(Attention)) continue;
    const auto& attention = std::any_cast<const Attention&>(layer.mixer.value);
    const ContextKind kind{
        {attention.heads, attention.kv_heads, attention.head_dim, attention.window},
        attention.rope,
        attention.sees_whole_images};
    plan.context = std::ranges::find(kinds_, kind) - kinds_.begin();
    if (plan.context == kinds_.size()) kinds_.push_back(kind);
    if (attention.norms_values)
      plan.ones = {upload(at::ones({attention.head_dim}), ops_->device())};
    if (attention.kv_layer) layers_.at(*attention.kv_layer).shares_keys = true;
  }
  tables_.resize(kinds_.size());
}

double Decoder::embedding_scale(double scale) const {
  return at::scalar_tensor(scale, config_.rounds_embedding_scale ? ops_->dtype() : at::kFloat)
      .item<double>();
}

ModelWeights Decoder::make_weights() const {
  ModelWeights weights;
  for (UnitLayout& layout : unit_layouts(config_))
    weights.units.emplace_back(std::move(layout), config_.quantization.value_or(Quantization::kNf4),
                               ops_);
  return weights;
}

Batch Decoder::make_batch(std::span<const int32_t> ids, const std::vector<Segment>& segments,
                          std::span<const int32_t> outputs, KeyLocation keys,
                          const std::vector<Segment>& windowed,
                          const std::vector<Segment>& recurrent,
                          std::span<const Sequence> sequences) const {
  const Positions positions = positions_of(segments, sequences);
  const at::Tensor on_device = index_tensor(positions.values, ops_->device());
  Batch batch{.ids = index_tensor(ids, ops_->device()),
              .outputs = index_tensor(outputs, ops_->device()),
              .images = image_rows_of(segments, sequences, config_, ops_->device())};
  if (batch.images.rows.defined())
    batch.ids.index_fill_(0, batch.images.rows, config_.padding_id.value_or(0));
  if (keys == KeyLocation::kInCache)
    batch.mode = ids.size() == segments.size() ? Mode::kDecoding : Mode::kPrefill;
  for (size_t context = 0; context < kinds_.size(); ++context) {
    const AttentionShape& shape = kinds_[context].shape;
    batch.contexts.push_back(
        {ops_->describe(shape.window > 0 && !windowed.empty() ? windowed : segments, keys, shape),
         rotations_at(context, on_device, positions)});
    if (kinds_[context].sees_whole_images)
      batch.contexts.back().segments.ahead = placeholders_ahead(segments, sequences);
  }
  if (taps_ > 0)
    batch.recurrences =
        ops_->describe_recurrences(recurrent.empty() ? segments : recurrent, keys, taps_);
  return batch;
}

void Decoder::replay_experts(Batch& batch, std::span<const uint8_t> experts) const {
  const int64_t tokens = batch.ids.numel();
  const auto has_all =
      [most = experts.empty() ? 0 : std::ranges::max(experts)](const LayerConfig& layer) {
        return !layer.experts || most < layer.experts->count;
      };
  if (std::ssize(experts) != tokens * config_.experts_per_token() ||
      !std::ranges::all_of(config_.layers, has_all))
    throw std::runtime_error("The experts that a sampler reported do not fit the model.");
  batch.experts = upload(at::tensor(at::ArrayRef(experts.data(), experts.size())), ops_->device())
                      .view({tokens, -1});
}

Rotations Decoder::rotations_at(size_t context, const at::Tensor& positions,
                                const Positions& on_host) const {
  const ContextKind& kind = kinds_[context];
  int32_t last = std::ranges::max(on_host.values);
  at::Tensor by_frequency;  // [tokens, the table's width], if any token lies in a grid
  if (!on_host.offsets.empty()) {
    TORCH_CHECK(!kind.rope.axes.empty(), "The model has no positions for an image's grid.");
    last += std::ranges::max(on_host.offsets);
    std::vector<int32_t> axes = kind.rope.axes;  // of the cosines, and again of the sines
    std::ranges::copy(kind.rope.axes, std::back_inserter(axes));
    by_frequency = index_tensor(on_host.offsets, ops_->device())
                       .view({-1, 3})
                       .add(positions.unsqueeze(1))
                       .index_select(1, index_tensor(axes, ops_->device()));
  }
  const auto rows_of = [&](at::Tensor& table, Rotated rotated) {
    if (!table.defined() || last >= table.size(0)) {
      const int64_t rows = std::bit_ceil(last + 1U);
      const at::Tensor values =
          at::tensor(rotations(kind.rope, kind.shape.head_dim, rows, rotated));
      table = upload(values.view({rows, -1}), ops_->device());
    }
    return by_frequency.defined() ? table.gather(0, by_frequency)
                                  : table.index_select(0, positions);
  };
  const at::Tensor key = rows_of(tables_[context].key, Rotated::kKeys);
  return {kind.rope.query_growth == 0 ? key : rows_of(tables_[context].query, Rotated::kQueries),
          key};
}

Stream Decoder::embed(const UnitWeights& root, const Batch& batch) const {
  const auto look_up = [&](const char* table) {
    return root[table].value.index_select(0, batch.ids).to(at::kFloat);
  };
  Stream stream{scaled(look_up(kEmbedding), embedding_scale_)};
  if (const auto& [rows, features] = batch.images; rows.defined())
    stream.hidden.index_copy_(0, rows, features.select(1, 0));
  if (config_.layer_input_size > 0)
    stream.layer_inputs = layer_inputs(root, stream.hidden, look_up(kLayerEmbedding)).unbind(1);
  return stream;
}

/// Returns [tokens, layers, size]: a projection of the embedding, plus the rows of a second table.
at::Tensor Decoder::layer_inputs(const UnitWeights& root, const at::Tensor& hidden,
                                 const at::Tensor& looked_up) const {
  const auto by_layer = [&](const at::Tensor& rows) {
    return rows.unflatten(1, {-1, config_.layer_input_size});
  };
  const at::Tensor projected = ops_->linear(hidden.to(ops_->dtype()), root[kLayerProjection],
                                            kNoWeight, root.linear(kLayerProjection).format);
  const at::Tensor normed =
      ops_->rms_norm(by_layer(scaled(projected, 1 / std::sqrt(config_.hidden_size))),
                     root[kLayerProjectionNorm], config_.rms_norm_eps);
  return scaled(by_layer(scaled(looked_up, layer_embedding_scale_)).add(normed), std::sqrt(0.5))
      .to(ops_->dtype());
}

void Decoder::embed_backward(const UnitWeights& root, const Batch& batch,
                             const Stream& embedded) const {
  const auto trains = [&](const char* module) { return root[module].grad.defined(); };
  const auto add_to_rows = [&](const Weight& table, const at::Tensor& grad) {
    const auto padding = config_.padding_id;
    table.grad.index_add_(
        0, batch.ids, padding ? grad.masked_fill(batch.ids.eq(*padding).unsqueeze(1), 0) : grad);
  };
  const auto of_layer_inputs = {kEmbedding, kLayerEmbedding, kLayerProjection,
                                kLayerProjectionNorm};
  if (config_.layer_input_size > 0 && std::ranges::any_of(of_layer_inputs, trains)) {
    // They are computed again, which adds to the gradient of `hidden`.
    std::vector<at::Tensor> grads;
    grads.reserve(embedded.layer_inputs.size());
    for (const at::Tensor& input : embedded.layer_inputs)
      grads.push_back(input.grad().defined() ? input.grad() : at::zeros_like(input));
    const at::AutoGradMode grad_mode(true);
    const Weight& table = root[kLayerEmbedding];
    const at::Tensor looked_up =
        table.value.index_select(0, batch.ids).to(at::kFloat).requires_grad_();
    layer_inputs(root, embedded.hidden, looked_up).backward(at::stack(grads, 1));
    if (trains(kLayerEmbedding)) add_to_rows(table, looked_up.grad());
  }
  if (!trains(kEmbedding)) return;
  const at::Tensor grad = scaled(embedded.hidden.grad(), embedding_scale_);
  const at::Tensor& of_images = batch.images.rows;
  add_to_rows(root[kEmbedding], of_images.defined() ? grad.index_fill(0, of_images, 0) : grad);
}

Stream Decoder::block(const UnitWeights& weights, const Batch& batch, Stream stream,
                      const Caches& caches) const {
  const size_t layer = weights.layer();
  Block{*ops_, config_, layer, layers_[layer], weights, batch, caches}.run(stream);
  const auto depth = static_cast<int64_t>(layer) + 1;
  if (const auto& [rows, features] = batch.images; rows.defined() && depth < features.size(1))
    stream.hidden = stream.hidden.index_add(0, rows, features.select(1, depth));
  return stream;
}

Stream Decoder::forward(const ModelWeights& weights, const Batch& batch,
                        std::span<const LayerCache> cache) const {
  Stream stream = embed(weights.root(), batch);
  for (const UnitWeights& unit : weights.blocks())
    stream = block(unit, batch, std::move(stream), {cache});
  return stream;
}

// A tied head is the embedding, whose gradient sums both uses.
const Weight& Decoder::head_of(const UnitWeights& root) const {
  return root[config_.tied_head ? kEmbedding : kHead];
}

at::Tensor Decoder::head_input(const UnitWeights& root, const Batch& batch,
                               const at::Tensor& hidden) const {
  return ops_->rms_norm(hidden.index_select(0, batch.outputs), root[kFinalNorm],
                        config_.rms_norm_eps);
}

at::Tensor Decoder::logprobs(const UnitWeights& root, const Batch& batch, const at::Tensor& hidden,
                             const at::Tensor& targets, const KnownLogprobs& known) const {
  const at::Tensor input = head_input(root, batch, hidden);
  HeadOptions head = head_;
  if (!batch.is_sampled) head.temperature = config_.logit_divisor;
  return batch.reuse ? as_cpu_logprobs(known, input, head_of(root), head, targets)
                     : ops_->logprobs(input, head_of(root), head, targets);
}

at::Tensor Decoder::entropies(const UnitWeights& root, const Batch& batch,
                              const at::Tensor& hidden) const {
  return ops_->entropies(head_input(root, batch, hidden), head_of(root), head_);
}

Distribution Decoder::next_token(const UnitWeights& root, const Batch& batch,
                                 const at::Tensor& hidden) const {
  return ops_->distribution(head_input(root, batch, hidden), head_of(root), head_);
}

}  // namespace cohort::policy
