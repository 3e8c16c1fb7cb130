#pragma once

#include <deque>
#include <span>
#include <vector>

#include "comm/process_group.h"
#include "learner/buffer.h"

namespace cohort::learner {

/// All-gathers units (the sharded buffers of one block, or of the embedding and the LM head) in a
/// given order. The next unit is always being prefetched.
class UnitGatherer {
 public:
  enum class Buffers : uint8_t { kAll, kTrainable };

  UnitGatherer(std::span<const Unit> units, comm::ProcessGroup shards, std::deque<size_t> order,
               Buffers which = Buffers::kAll);

  /// Returns the next unit's whole buffers, undefined for those that were not asked for.
  std::vector<at::Tensor> next();

 private:
  void start();

  std::span<const Unit> units_;
  comm::ProcessGroup shards_;
  std::deque<size_t> order_;
  Buffers which_;
  std::vector<comm::Pending<at::Tensor>> in_flight_;  // by buffer
};

/// Reduce-scatters one backward pass's gradients, and adds them to each rank's shard. One unit's
/// communication overlaps the backward pass of the next.
class GradientReducer {
 public:
  /// `dtype` is the one that gradients are sent in. In the last pass before an update, the shards
  /// are also all-reduced over the replicas.
  GradientReducer(comm::Mesh mesh, at::ScalarType dtype, bool is_last_pass);

  /// Returns unsharded fp32 gradients for the unit's backward pass to add to. Those of frozen
  /// buffers are undefined.
  [[nodiscard]] std::vector<at::Tensor> begin(const Unit& unit) const;

  /// Waits for the previous unit's reduce-scatter, and starts that of `grads`.
  void end(const Unit& unit, const std::vector<at::Tensor>& grads);

  /// Waits until all gradients are in the shards.
  void finish();

 private:
  struct Sum {
    at::Tensor shard;
    comm::Pending<at::Tensor> result;
  };

  void finish_scatters();

  comm::Mesh mesh_;
  at::ScalarType dtype_;
  bool is_last_pass_;
  std::vector<Sum> over_shards_;
  std::vector<Sum> over_replicas_;
};

}  // namespace cohort::learner
