#pragma once

#include <deque>
#include <span>
#include <vector>

#include "comm/process_group.h"
#include "learner/buffer.h"

namespace cohort::learner {

/// Gathers units in a given order, with the next one always in flight.
class Gathers {
 public:
  enum class Buffers : uint8_t { kAll, kTrainable };

  Gathers(std::span<const Unit> units, comm::ProcessGroup shards, std::deque<size_t> order,
          Buffers which = Buffers::kAll);

  /// Returns the next unit's whole buffers, undefined for those that were not asked for.
  std::vector<at::Tensor> next();

 private:
  [[nodiscard]] bool wants(const Buffer& buffer) const;
  void start();

  std::span<const Unit> units_;
  comm::ProcessGroup shards_;
  std::deque<size_t> order_;
  Buffers which_;
  comm::Pending<std::vector<at::Tensor>> in_flight_;
};

/// Sums one pass's gradients into the shards, each unit's while the next is differentiated.
class Reductions {
 public:
  /// After the last pass of an update, the shards are summed over the replicas too.
  Reductions(comm::Mesh mesh, at::ScalarType dtype, bool is_last_pass);

  /// Returns whole fp32 gradients for the unit's backward to add to, undefined where it is frozen.
  [[nodiscard]] std::vector<at::Tensor> begin(const Unit& unit) const;
  void end(const Unit& unit, const std::vector<at::Tensor>& grads);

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
