#pragma once

#include <functional>
#include <optional>
#include <string>

#include "comm/process_group.h"
#include "comm/protocol/control.h"
#include "comm/protocol/weight_sync.h"

namespace cohort::comm {

/// One member's end of the broadcast group: the process group that carries weights from the
/// learner's shards to the rollout workers. It is separate from the process groups that training
/// uses, so its failure harms nothing else.
class Broadcaster {
 public:
  /// Returns the bytes of one shard of one flat buffer, to send from or to receive into. An
  /// undefined tensor means that this member discards them.
  using Parts = std::function<at::Tensor(size_t shard, size_t buffer)>;

  Broadcaster(MachineInfo machine_info, at::Device device)
      : machine_info_(std::move(machine_info)), device_(device) {}

  /// The id of the broadcast group that this member is still in, if any.
  [[nodiscard]] std::optional<int64_t> group() const { return group_id_; }

  /// Broadcasts each trainable buffer from its shards to all members, after forming the broadcast
  /// group if it is new. On an error it leaves the broadcast group and returns the reason.
  std::optional<std::string> run(const BroadcastRank& broadcast_rank,
                                 const WeightManifest& manifest, const Parts& parts);

 private:
  void move_buffers(const WeightManifest& manifest, const Parts& parts) const;

  MachineInfo machine_info_;
  at::Device device_;
  std::optional<int64_t> group_id_;
  ProcessGroup group_;
};

}  // namespace cohort::comm
