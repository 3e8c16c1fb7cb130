#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "comm/broadcast.h"
#include "comm/socket.h"

namespace cohort::comm {

/// A worker could not get the weights. what() is printed after the worker's name.
struct SyncError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// A rollout worker's copy of the weights that the learner has published.
///
/// The weights are flat buffers, sharded over the learner's ranks; a "part" is one shard of one
/// buffer. The mirror remembers the checksum of each part that it holds. A sync
/// first takes part in the broadcast, if there is one, and then fetches over ZeroMQ each part whose
/// checksum differs from the manifest's. That one rule sends a frozen base model only once, repairs
/// a failed broadcast, and lets a rank answer with a delta when it knows the version that the
/// worker holds.
class WeightMirror {
 public:
  struct Version {
    /// The flat buffers of each unit, such as a decoder block. A frozen buffer is undefined if an
    /// earlier sync has returned it.
    std::vector<std::vector<at::Tensor>> units;
    Synced report;
  };

  explicit WeightMirror(const MachineInfo& machine_info, at::Device device = at::kCPU)
      : machine_info_(machine_info), device_(device), broadcaster_(machine_info, device) {}

  /// The id of the broadcast group that this worker is still in, if any.
  [[nodiscard]] std::optional<int64_t> group() const { return broadcaster_.group(); }

  /// Returns once every checksum matches, or throws SyncError. Either way it overwrites the buffers
  /// that it returned before. `on_progress` is called often, and may throw.
  Version sync(const Sync& request, const std::function<void()>& on_progress);

 private:
  struct Buffer {
    at::Tensor parts;                           // [shards, bytes]
    std::vector<std::optional<uint64_t>> held;  // the checksum of each part, if known
  };

  void allocate_buffers(const WeightManifest& manifest);
  Synced receive_broadcast(const BroadcastRank& broadcast_rank, const WeightManifest& manifest,
                           const std::function<void()>& on_progress);
  int64_t fetch_or_retry(const WeightManifest& manifest, size_t shard,
                         const std::function<void()>& on_progress);
  int64_t fetch(const WeightManifest& manifest, size_t shard,
                const std::function<void()>& on_progress);

  MachineInfo machine_info_;
  at::Device device_;
  Broadcaster broadcaster_;
  std::vector<Buffer> buffers_;
  std::map<size_t, Dealer> sources_;  // by shard
};

}  // namespace cohort::comm
