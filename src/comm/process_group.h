#pragma once

#include <ATen/core/Tensor.h>

#include <chrono>
#include <filesystem>
#include <functional>
#include <memory>
#include <vector>

namespace cohort::comm {

/// A collective in flight. Calling it waits, up to the group's timeout, and gives the result.
template <typename Result>
using Pending = std::function<Result()>;

/// Ranks that make the same collective calls in the same order, on flat tensors. A group of one,
/// which is the default, answers each call with its input. Copies share one connection.
class ProcessGroup {
 public:
  struct Traffic {
    int64_t gathers = 0;
    int64_t gathered_bytes = 0;  // from other ranks
  };

  ProcessGroup() = default;

  /// The ranks meet through a file that does not exist before.
  ProcessGroup(const std::filesystem::path& meeting_point, int rank, int size,
               std::chrono::milliseconds timeout);

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] Traffic traffic() const;

  /// Returns each tensor joined over the ranks. They travel as bytes, so one all-gather carries
  /// them all, whatever their dtypes.
  [[nodiscard]] Pending<std::vector<at::Tensor>> all_gather(std::vector<at::Tensor> shards) const;

  /// Returns this rank's part of the sum, which is taken in `dtype`.
  [[nodiscard]] Pending<at::Tensor> reduce_scatter(const at::Tensor& whole,
                                                   at::ScalarType dtype) const;

  /// Returns the sum, with the same bits on each rank. It may overwrite `values`.
  [[nodiscard]] Pending<at::Tensor> all_reduce(const at::Tensor& values,
                                               at::ScalarType dtype) const;

 private:
  struct Connection;

  int rank_ = 0;
  int size_ = 1;
  std::shared_ptr<Connection> connection_;
};

/// One rank's place among replicas × shards. A shard group is consecutive ranks.
struct Mesh {
  ProcessGroup shards;    // the ranks that hold one replica between them
  ProcessGroup replicas;  // the ranks that hold the same shard
};

/// `folder` is empty at first, and the same for all ranks.
Mesh make_mesh(const std::filesystem::path& folder, int rank, int ranks, int shards,
               std::chrono::milliseconds timeout);

}  // namespace cohort::comm
