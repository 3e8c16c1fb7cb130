#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "comm/clock.h"
#include "comm/messages.h"

namespace cohort::comm {

/// A collective in flight. Calling it waits, up to the group's timeout, and gives the result. On a
/// GPU it runs on the group's own stream, after what was queued before it, and the call makes the
/// current stream wait instead of the host. It keeps its tensors from the allocator until then.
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

  struct Options {
    Seconds timeout;
    at::Device device = at::kCPU;  // of all its tensors: Gloo serves a CPU, and NCCL a GPU
    bool may_fail = false;         // as in NcclOptions; Gloo always throws
  };

  ProcessGroup() = default;

  /// The ranks meet in the site's store, under a name that no group had before.
  ProcessGroup(const Site& site, const std::string& name, int rank, int size,
               const Options& options);

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] Traffic traffic() const;
  void set_timeout(Seconds timeout) const;

  /// Returns each tensor joined over the ranks. They travel as bytes, so one all-gather carries
  /// them all, whatever their dtypes.
  [[nodiscard]] Pending<std::vector<at::Tensor>> all_gather(std::vector<at::Tensor> shards) const;

  /// Returns this rank's part of the sum, which is taken in `dtype`.
  [[nodiscard]] Pending<at::Tensor> reduce_scatter(const at::Tensor& whole,
                                                   at::ScalarType dtype) const;

  /// Returns the sum, with the same bits on each rank. It may overwrite `values`.
  [[nodiscard]] Pending<at::Tensor> all_reduce(const at::Tensor& values,
                                               at::ScalarType dtype) const;

  /// Writes the values of the rank `root` over everybody else's.
  [[nodiscard]] Pending<void> broadcast(const at::Tensor& values, int root) const;

 private:
  struct Connection;
  struct Call;

  /// Asserts NCCL's rules, on Gloo too.
  [[nodiscard]] at::Tensor checked(at::Tensor flat) const;

  int rank_ = 0;
  int size_ = 1;
  at::Device device_ = at::kCPU;
  std::shared_ptr<Connection> connection_;
};

/// One rank's place among replicas × shards. A shard group is consecutive ranks.
struct Mesh {
  ProcessGroup shards;    // the ranks that hold one replica between them
  ProcessGroup replicas;  // the ranks that hold the same shard
};

Mesh make_mesh(const Site& site, int rank, int ranks, int shards,
               const ProcessGroup::Options& options);

}  // namespace cohort::comm
