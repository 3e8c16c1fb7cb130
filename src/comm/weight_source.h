#pragma once

#include <ATen/core/Tensor.h>

#include <mutex>
#include <optional>
#include <vector>

#include "comm/broadcast.h"
#include "comm/server.h"

namespace cohort::comm {

/// One rank's shard of the published weights. Workers fetch it at any time, while the rank trains
/// too, and none of them can make the rank wait.
class WeightSource {
 public:
  /// A shard of a flat buffer, in its travelling dtype.
  struct Value {
    int64_t unit;
    bool trains;
    at::Tensor shard;
  };

  /// The values stay the caller's, which changes those that train between publications.
  WeightSource(const Site& site, const std::string& name, std::vector<Value> values);

  [[nodiscard]] const Address& address() const { return server_.address(); }

  /// Copies the values as they are now, in place of the last version.
  Offer publish(const Publish& request);

  /// This rank's part in a Sync with a seat. The values must be as they were published.
  Synced broadcast(const Seat& seat, const Manifest& manifest, const std::function<void()>& pulse);

 private:
  struct Part {
    at::Tensor bytes;
    uint64_t checksum = 0;
    std::optional<uint64_t> earlier;           // the checksum that the deltas start from
    std::vector<std::optional<Bytes>> deltas;  // by bucket; unset where the whole is smaller
  };

  static void renew(Part& part, const Value& value, bool with_deltas);
  Bucket answer(const Fetch& request);

  std::vector<Value> values_;
  std::mutex mutex_;  // between publish() and the server's thread
  int64_t version_ = -1;
  std::vector<Part> parts_;
  Broadcaster broadcaster_;
  Server server_;
};

}  // namespace cohort::comm
