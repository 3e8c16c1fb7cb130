#include "policy/mixers/attention.h"

#include <ATen/ops/cat.h>

#include "policy/block/block.h"

namespace cohort::policy {
namespace {

/// Takes the gates out of the projections, where each head's query is followed by its gate.
at::Tensor take_gates(at::Tensor& projected, const AttentionConfig& config) {
  const int64_t width = 2 * config.heads * config.head_dim;
  const auto parts = projected.split_with_sizes({width, projected.size(1) - width}, 1);
  const auto halves = parts[0].unflatten(1, {config.heads, 2, config.head_dim}).unbind(2);
  projected = at::cat({halves[0].flatten(1), parts[1]}, 1);
  return halves[1].flatten(1);
}

/// The queries, and the keys and values that they attend to, but for those in a sampler's cache.
Qkv qkv_in(const AttentionConfig& config, const Block& block, const at::Tensor& projected,
           const QkvSteps& steps, Stream& stream) {
  Qkv qkv = block.ops.qkv_of(projected, steps);
  if (config.kv_layer) {
    const KeyValues& shared = stream.shared.at(*config.kv_layer);
    return {qkv.query, shared.keys, shared.values};
  }
  if (config.norms_values) qkv.value = block.ops.rms_norm(qkv.value, block.plan.ones, steps.eps);
  if (LayerCache* kept = block.caches.kept) {
    qkv.value = qkv.value.contiguous();  // a view would keep the queries alive too
    *kept = {qkv.key, qkv.value};
  }
  if (const LayerCache* prompt = block.caches.prompt) {
    const KeyValues earlier{prompt->at(0), prompt->at(1)};
    qkv.key = at::cat({earlier.keys, qkv.key});
    qkv.value = at::cat({earlier.values, qkv.value});
  }
  if (block.plan.shares_keys) stream.shared[block.layer] = {qkv.key, qkv.value};
  return qkv;
}

at::Tensor attend_in_cache(const AttentionConfig& config, const Block& block,
                           const at::Tensor& projected, const QkvSteps& steps, Stream& stream) {
  const auto attend = [&](const at::Tensor& input, const QkvSteps& left) {
    const LayerCache& cache = block.caches.sampler[config.kv_layer.value_or(block.layer)];
    return block.costly.cached_attention(
        input, left, block.batch.contexts[block.plan.context].segments,
        {config.score_divisor, block.weights[config.sinks]}, {cache[0], cache[1]});
  };
  // The op adds the bias and applies the norms and RoPE, unless the layer needs more than those. A
  // layer that attends to another's keys stores the batch's again.
  if (!config.kv_layer && !config.norms_values && !block.plan.shares_keys)
    return attend(projected, steps);
  return attend(qkv_in(config, block, projected, steps, stream).joined(),
                QkvSteps::none(config.kv_heads, config.head_dim));
}

}  // namespace

void Attention::declare(UnitBuilder& unit) const {
  const int64_t queries = heads * head_dim;
  const int64_t keys = kv_heads * head_dim;
  std::vector<int64_t> outputs = {is_gated ? 2 * queries : queries};
  if (!kv_layer) outputs.insert(outputs.end(), values_are_keys ? 1 : 2, keys);
  unit.linear(qkv, unit.hidden_size(), outputs, qkv_bias);
  if (qk_norm != QkNorm::kNone) {
    unit.norm(query_norm, qk_norm == QkNorm::kAllHeads ? queries : head_dim);
    if (!kv_layer) unit.norm(key_norm, qk_norm == QkNorm::kAllHeads ? keys : head_dim);
  }
  if (!sinks.empty()) unit.tensor(sinks, ParameterKind::kVector, {heads});
  unit.linear({output}, queries, {unit.hidden_size()}, output_bias);
}

MixerNeeds Attention::needs() const {
  const int64_t queries = heads * head_dim;
  const int64_t keys = kv_heads * head_dim;
  // Training keeps its inputs and its output, and the inputs of any norms and of a gate.
  return {.cached = kv_layer ? 0 : 2 * keys,
          .window = window,
          .activations = ((queries + keys) * (qk_norm == QkNorm::kNone ? 2 : 3)) +
                         (is_gated ? 2 * queries : 0),
          .reused = queries};
}

LayerCache Attention::make_cache(const Ops& ops, int64_t slots) const {
  const auto [keys, values] = ops.make_cache(slots, kv_heads, head_dim);
  return {keys, values};
}

at::Tensor Attention::forward(const Block& block, const at::Tensor& normed, Stream& stream) const {
  const Linear& first = block.weights.linear(qkv.front());
  const Batch::Context& context = block.batch.contexts[block.plan.context];
  // A CPU's matmul adds the bias for free. On a GPU it shares a kernel with the later steps.
  const bool defers_bias = !block.ops.device().is_cpu() && !is_gated && !values_are_keys;
  at::Tensor projected = block.project(first, normed, defers_bias ? kNoWeight : first.bias);
  const at::Tensor gates = is_gated ? take_gates(projected, *this) : at::Tensor();
  if (values_are_keys) projected = at::cat({projected, projected.slice(1, heads * head_dim)}, 1);
  const QkvSteps steps{defers_bias ? first.bias : kNoWeight,
                       qk_norm == QkNorm::kNone ? kNoWeight : block.weights[query_norm],
                       qk_norm == QkNorm::kNone || kv_layer ? kNoWeight : block.weights[key_norm],
                       block.model.rms_norm_eps,
                       context.rotations,
                       kv_layer ? 0 : kv_heads,
                       head_dim};
  at::Tensor attended;
  if (block.batch.mode == Mode::kTraining) {
    const Qkv inputs = qkv_in(*this, block, projected, steps, stream);
    if (block.caches.ends_when_kept) return {};
    attended =
        block.costly.attention(inputs, context.segments, {score_divisor, block.weights[sinks]})
            .flatten(1);
  } else {
    attended = attend_in_cache(*this, block, projected, steps, stream).flatten(1);
  }
  return block.project(output,
                       is_gated ? block.gated(attended, gates, Activation::kSigmoid) : attended);
}

}  // namespace cohort::policy
