#include "rollout/cuda_graph_cache.h"

#include <ATen/ops/full_like.h>

#include <algorithm>
#include <bit>

#include "policy/gpu.h"

namespace cohort::rollout {

bool CudaGraphCache::pad(Plan& plan) {
  const auto is_prompt = [](const Plan::Owner& owner) { return !owner.member; };
  if (plan.segments.size() != plan.ids.size() || std::ranges::any_of(plan.owners, is_prompt))
    return false;
  // Reading the weights takes longer than computing 32 rows. But flash attention splits long keys
  // among its blocks only if it sees few sequences, and it counts the padding too.
  const auto is_long = [](const policy::Segment& segment) {
    return segment.prefix.length + segment.own.length > policy::kLongKeys;
  };
  const size_t fewest = std::ranges::any_of(plan.segments, is_long) ? 8 : 32;
  const size_t step = std::max<size_t>(8, std::bit_floor(plan.ids.size()) / 8);
  const size_t rows = std::max(fewest, (plan.ids.size() + step - 1) / step * step);
  while (plan.ids.size() < rows) {
    plan.segments.push_back({.tokens = {static_cast<int32_t>(plan.ids.size()), 1}});
    plan.windowed_segments.push_back(plan.segments.back());
    if (!plan.recurrent_segments.empty()) plan.recurrent_segments.push_back(plan.segments.back());
    plan.ids.push_back(0);
  }
  return true;
}

PassOutput CudaGraphCache::run(const policy::Batch& batch, const Pass& pass) {
  std::vector<int64_t> shape = {batch.ids.numel()};
  for (const auto& context : batch.contexts) shape.push_back(context.segments.max_keys);
  Graph& graph = graphs_[shape];
  const at::Tensor& steps = batch.recurrences.steps;
  if (!graph.launch) {
    graph.inputs = batch;
    // A capture runs the pass as a warm-up. Keys can be stored twice, but a state would move twice.
    if (steps.defined())
      graph.inputs.recurrences.steps = at::full_like(steps, policy::Recurrence::kNone);
    graph.launch = policy::gpu::capture([&graph, pass] { graph.output = pass(graph.inputs); });
  }
  graph.inputs.ids.copy_(batch.ids);
  if (steps.defined()) graph.inputs.recurrences.steps.copy_(steps);
  for (size_t i = 0; i < batch.contexts.size(); ++i) {
    const auto& [segments, rotations] = graph.inputs.contexts[i];
    segments.index.copy_(batch.contexts[i].segments.index);
    rotations.key.copy_(batch.contexts[i].rotations.key);
    if (!rotations.query.is_same(rotations.key))
      rotations.query.copy_(batch.contexts[i].rotations.query);
  }
  graph.launch();
  return graph.output;
}

}  // namespace cohort::rollout
