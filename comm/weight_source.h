#pragma once

#include <ATen/core/Tensor.h>

#include <mutex>
#include <optional>
#include <vector>

#include "comm/broadcast.h"
#include "comm/server.h"

namespace cohort::comm {

/// Serves one learner rank's shard of the weights. Rollout workers fetch it over ZeroMQ, even while
/// the rank trains, and none of them can make the rank wait.
///
/// It serves from a snapshot on the host, which it takes when publish() or a worker asks for it. So
/// weights that travel only by broadcast never leave their device.
class WeightSource {
 public:
  /// This rank's shard of one flat buffer of weights, in the dtype in which it is sent.
  struct Value {
    int64_t unit;
    bool trains;
    at::Tensor shard;
  };

  /// The caller keeps the tensors, and updates the trainable ones in place between publications.
  WeightSource(const MachineInfo& machine_info, const std::string& name, std::vector<Value> values);

  [[nodiscard]] const Address& address() const { return server_.address(); }

  /// Makes the values as they are now the version that is served.
  ShardManifest publish(const Publish& request);

  /// Takes part in a broadcast to the workers. The values must not have changed since publish().
  Synced broadcast(const BroadcastRank& broadcast_rank, const WeightManifest& manifest,
                   const std::function<void()>& on_progress);

 private:
  struct Part {
    uint64_t checksum = 0;
    at::Tensor snapshot;                       // undefined until it is asked for
    std::optional<uint64_t> delta_base;        // the checksum that the deltas start from
    std::vector<std::optional<Bytes>> deltas;  // by bucket; unset where the whole is smaller
  };

  [[nodiscard]] at::Tensor snapshot_of(const Value& value) const;
  void update_snapshot(Part& part, const Value& value) const;
  Bucket answer(const FetchBucket& request);

  std::vector<Value> values_;
  /// On a GPU, so that a snapshot waits neither for training nor for a broadcast that is failing.
  std::optional<c10::Stream> side_stream_;
  std::mutex mutex_;  // between publish() and the server's thread
  int64_t version_ = -1;
  std::vector<Part> parts_;
  Broadcaster broadcaster_;
  Server server_;
};

}  // namespace cohort::comm
