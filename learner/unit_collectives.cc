#include "learner/unit_collectives.h"

#include <utility>

namespace cohort::learner {

UnitGatherer::UnitGatherer(std::span<const Unit> units, comm::ProcessGroup shards,
                           std::deque<size_t> order, Buffers which)
    : units_(units), shards_(std::move(shards)), order_(std::move(order)), which_(which) {
  start();
}

void UnitGatherer::start() {
  for (const Buffer& buffer : units_[order_.front()]) {
    if (which_ == Buffers::kAll || buffer.trains()) {
      in_flight_.push_back(shards_.all_gather(buffer.value));
    } else {
      in_flight_.emplace_back([] { return at::Tensor(); });
    }
  }
}

std::vector<at::Tensor> UnitGatherer::next() {
  std::vector<at::Tensor> wholes;
  for (const auto& whole : std::exchange(in_flight_, {})) wholes.push_back(whole());
  order_.pop_front();
  if (!order_.empty()) start();
  return wholes;
}

GradientReducer::GradientReducer(comm::Mesh mesh, at::ScalarType dtype, bool is_last_pass)
    : mesh_(std::move(mesh)), dtype_(dtype), is_last_pass_(is_last_pass) {}

std::vector<at::Tensor> GradientReducer::begin(const Unit& unit) const {
  std::vector<at::Tensor> grads(unit.size());
  for (size_t i = 0; i < unit.size(); ++i) {
    if (!unit[i].trains()) continue;
    const at::Tensor& shard = unit[i].grad;
    const bool is_whole = mesh_.shards.size() == 1 && shard.scalar_type() == at::kFloat;
    grads[i] =
        is_whole ? shard : shard.new_zeros({shard.numel() * mesh_.shards.size()}, at::kFloat);
  }
  return grads;
}

void GradientReducer::end(const Unit& unit, const std::vector<at::Tensor>& grads) {
  finish_scatters();
  for (size_t i = 0; i < unit.size(); ++i) {
    if (!unit[i].trains()) continue;
    over_shards_.push_back({unit[i].grad, mesh_.shards.reduce_scatter(grads[i], dtype_)});
  }
}

void GradientReducer::finish_scatters() {
  for (const auto& [shard, result] : std::exchange(over_shards_, {})) {
    if (const at::Tensor part = result(); !part.is_same(shard)) shard.add_(part);
    if (is_last_pass_) over_replicas_.push_back({shard, mesh_.replicas.all_reduce(shard, dtype_)});
  }
}

void GradientReducer::finish() {
  finish_scatters();
  for (const auto& [shard, result] : std::exchange(over_replicas_, {})) shard.copy_(result());
}

}  // namespace cohort::learner
