#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "comm/broadcast.h"
#include "comm/socket.h"

namespace cohort::comm {

/// Its text is the rest of a sentence about the worker.
struct SyncError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// A worker's copy of the published weights. It knows each part by its checksum, and fetches those
/// that differ from the manifest's. That one rule sends a frozen base only once, picks a delta that
/// fits, and finishes a broadcast that broke off.
class WeightMirror {
 public:
  struct Version {
    std::vector<std::vector<at::Tensor>> units;  // flat buffers; undefined where frozen and known
    Synced report;
  };

  explicit WeightMirror(const Site& site, at::Device device = at::kCPU)
      : site_(site), device_(device), broadcaster_(site, device) {}

  [[nodiscard]] std::optional<int64_t> group() const { return broadcaster_.group(); }

  /// Returns only when every checksum holds, and else throws SyncError. Either way it
  /// writes over the buffers that it returned before. `pulse` is called often, and may throw.
  Version sync(const Sync& request, const std::function<void()>& pulse);

 private:
  struct Buffer {
    at::Tensor parts;                           // [shards, bytes]
    std::vector<std::optional<uint64_t>> held;  // the checksum of each
  };

  void make_room(const Manifest& manifest);
  int64_t fetch_or_retry(const Manifest& manifest, size_t shard,
                         const std::function<void()>& pulse);
  int64_t fetch(const Manifest& manifest, size_t shard, const std::function<void()>& pulse);

  Site site_;
  at::Device device_;
  Broadcaster broadcaster_;
  std::vector<Buffer> buffers_;
  std::map<size_t, Dealer> sources_;  // by shard
};

}  // namespace cohort::comm
