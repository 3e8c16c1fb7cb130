#include "rollout/cuda_graph_cache.h"

#include <algorithm>
#include <bit>

#include "policy/gpu.h"

namespace cohort::rollout {

bool CudaGraphCache::pad(Plan& plan) {
  constexpr size_t kFewestRows = 32;  // reading the weights takes longer than computing these
  if (plan.segments.size() != plan.ids.size()) return false;
  const size_t rows = std::bit_ceil(std::max(plan.ids.size(), kFewestRows));
  plan.ids.resize(rows, int32_t{plan.ids.back()});
  while (plan.segments.size() < rows) {
    policy::Segment copy = plan.segments.back();
    ++copy.tokens.begin;
    plan.segments.push_back(copy);
  }
  return true;
}

at::Tensor CudaGraphCache::run(const policy::Batch& batch, const Pass& pass) {
  Graph& graph = graphs_[{batch.ids.numel(), batch.segments.max_keys}];
  if (graph.launch) {
    graph.inputs.ids.copy_(batch.ids);
    graph.inputs.segments.index.copy_(batch.segments.index);
    graph.inputs.rotations.copy_(batch.rotations);
  } else {
    graph.inputs = batch;
    graph.launch = policy::gpu::capture([&graph, pass] { graph.output = pass(graph.inputs); });
  }
  graph.launch();
  return graph.output;
}

}  // namespace cohort::rollout
