#include "policy/block/costly_ops.h"

#include "policy/ops/cpu/cpu_ops.h"

namespace cohort::policy {

at::Tensor CostlyOps::linear(const Linear& linear, const at::Tensor& input,
                             const Weight& bias) const {
  const auto apply = [&](const at::Tensor& rows) {
    return ops.linear(rows, linear.weight, bias, linear.format);
  };
  if (!reuse) return apply(input);
  const at::Tensor output =
      reuse->output({layer, linear.module}, [&] { return apply(reuse->missing(input)); });
  return as_cpu_linear(output, input, linear.weight, bias, linear.format);
}

// What is kept lies by token, so the tokens that are missing get a routing of their own.
at::Tensor CostlyOps::grouped_linear(const Linear& experts, const at::Tensor& rows,
                                     const at::Tensor& chosen, const Routing& routing) const {
  if (!reuse) return ops.grouped_linear(rows, experts.weight, routing.ends);
  const at::Tensor by_token = reuse->output({layer, experts.module}, [&] {
    const Routing own = ops.route(reuse->missing(chosen), routing.ends.numel());
    const at::Tensor sources = reuse->missing(routing.places).flatten().index_select(0, own.order);
    return ops.grouped_linear(rows.index_select(0, sources), experts.weight, own.ends)
        .index_select(0, own.places.flatten())
        .unflatten(0, own.places.sizes());
  });
  return as_cpu_grouped_linear(by_token.flatten(0, 1).index_select(0, routing.order), rows,
                               experts.weight, routing.ends);
}

at::Tensor CostlyOps::attention(const Qkv& qkv, const Segments& segments,
                                const Scoring& scoring) const {
  if (!reuse) return ops.attention(qkv, segments, scoring);
  const at::Tensor output = reuse->output({layer}, [&] {
    const Segments missing{
        .list = reuse->missing(segments.list), .window = segments.window, .ahead = segments.ahead};
    return reuse->missing(ops.attention(qkv, missing, scoring));
  });
  return as_cpu_attention(output, qkv, segments, scoring);
}

at::Tensor CostlyOps::cached_attention(const at::Tensor& projected, const QkvSteps& steps,
                                       const Segments& segments, const Scoring& scoring,
                                       const KeyValues& cache) const {
  at::Tensor output = ops.cached_attention(projected, steps, segments, scoring, cache);
  if (reuse) reuse->keep({layer}, reuse->missing(output));
  return output;
}

}  // namespace cohort::policy
