// A block's attention, from its normed input to the input of its output projection.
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

/// The queries, and the keys and values that they attend to, but for those in a cache.
Qkv qkv_in(const Block& block, const at::Tensor& projected, const QkvSteps& steps, Stream& stream) {
  const AttentionConfig& config = block.config.attention;
  Qkv qkv = block.ops.qkv_of(projected, steps);
  if (config.kv_layer) {
    const KeyValues& shared = stream.shared.at(*config.kv_layer);
    return {qkv.query, shared.keys, shared.values};
  }
  if (config.norms_values) qkv.value = block.ops.rms_norm(qkv.value, block.plan.ones, steps.eps);
  if (Memory* kept = block.neighbours.kept) {
    qkv.value = qkv.value.contiguous();  // a view would keep the queries alive too
    *kept = {qkv.key, qkv.value};
  }
  if (const Memory* held = block.neighbours.held) {
    qkv.key = at::cat({held->front(), qkv.key});
    qkv.value = at::cat({held->back(), qkv.value});
  }
  if (block.plan.shares_keys) stream.shared[block.layer] = {qkv.key, qkv.value};
  return qkv;
}

at::Tensor attend_in_batch(const Block& block, const at::Tensor& projected, const QkvSteps& steps,
                           Stream& stream) {
  const Qkv qkv = qkv_in(block, projected, steps, stream);
  if (block.neighbours.ends_when_kept) return qkv.query;
  const Segments& segments = block.batch.contexts[block.plan.context].segments;
  const double divisor = block.config.attention.score_divisor;
  const auto& reuse = block.batch.reuse;
  if (!reuse) return block.ops.attention(qkv, segments, divisor);
  const auto compute = [&] {
    const Segments missing{reuse->missing(segments.list), segments.window};
    return reuse->missing(block.ops.attention(qkv, missing, divisor));
  };
  return block.ops.as_attention(reuse->output({block.layer}, compute), qkv, segments, divisor);
}

at::Tensor attend_in_cache(const Block& block, at::Tensor projected, const QkvSteps& steps,
                           Stream& stream) {
  const AttentionConfig& config = block.config.attention;
  // The op adds the bias and applies the norms and RoPE, unless the layer needs more than those.
  const bool takes_steps_here = config.kv_layer || config.norms_values || block.plan.shares_keys;
  if (takes_steps_here) {  // a layer that attends to another's keys stores the batch's again
    const auto [query, key, value] = qkv_in(block, projected, steps, stream);
    projected = at::cat({query, key, value}, 1).flatten(1);
  }
  const QkvSteps none = QkvSteps::none(config.kv_heads, config.head_dim);
  const auto& [keys, values] = block.neighbours.cache[config.kv_layer.value_or(block.layer)];
  at::Tensor output = block.ops.cached_attention(projected, takes_steps_here ? none : steps,
                                                 block.batch.contexts[block.plan.context].segments,
                                                 config.score_divisor, {keys, values});
  if (const auto& reuse = block.batch.reuse) reuse->keep({block.layer}, reuse->missing(output));
  return output;
}

}  // namespace

at::Tensor Block::attention(const at::Tensor& normed, Stream& stream) const {
  using enum WeightRole;
  const AttentionConfig& own = config.attention;
  // A CPU's matmul adds the bias for free. On a GPU it shares a kernel with the later steps.
  const bool defers_bias = !ops.device().is_cpu() && !own.is_gated && !own.values_are_keys;
  at::Tensor projected =
      project(plan.stacks.qkv, normed, defers_bias ? kNoWeight : weights[kQkvBias]);
  const at::Tensor gates = own.is_gated ? take_gates(projected, own) : at::Tensor();
  if (own.values_are_keys)
    projected = at::cat({projected, projected.slice(1, own.heads * own.head_dim)}, 1);
  const QkvSteps steps{defers_bias ? weights[kQkvBias] : kNoWeight,
                       weights[kQueryNorm],
                       weights[kKeyNorm],
                       model.rms_norm_eps,
                       batch.contexts[plan.context].rotations,
                       own.kv_layer ? 0 : own.kv_heads,
                       own.head_dim};
  const at::Tensor attended =
      (neighbours.cache.empty() ? attend_in_batch(*this, projected, steps, stream)
                                : attend_in_cache(*this, projected, steps, stream))
          .flatten(1);
  return own.is_gated ? gated(attended, gates, Activation::kSigmoid) : attended;
}

}  // namespace cohort::policy
