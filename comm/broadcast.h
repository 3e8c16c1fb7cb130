#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>

#include "comm/process_group.h"
#include "comm/protocol/control.h"
#include "comm/protocol/weight_sync.h"

namespace cohort::comm {

/// One member's end of the broadcast group, which carries weights from the learner's shards to the
/// rollout workers. It has a process group for each shard, of that shard's rank and all workers, so
/// no rank receives another's shard. They are separate from the process groups that training uses,
/// so their failure harms nothing else.
class Broadcaster {
 public:
  /// Returns the bytes of one shard of one flat buffer, to send from or to receive into.
  using Parts = std::function<at::Tensor(size_t shard, size_t buffer)>;

  Broadcaster(MachineInfo machine_info, at::Device device)
      : machine_info_(std::move(machine_info)), device_(device) {}
  Broadcaster(const Broadcaster&) = delete;
  Broadcaster& operator=(const Broadcaster&) = delete;
  ~Broadcaster() { leave(); }

  /// The id of the broadcast group that this member is still in, if any.
  [[nodiscard]] std::optional<int64_t> group() const { return group_id_; }

  /// Whether a call outlasted its own timeout, as NCCL's abort can after a peer is killed. The call
  /// was abandoned, and may yet write to the parts. All later broadcasts fail at once.
  [[nodiscard]] bool is_stuck() const { return is_stuck_; }

  /// Broadcasts each trainable buffer from its shards to the workers, after forming the broadcast
  /// group if it is new. On an error it leaves the broadcast group and returns the reason.
  std::optional<std::string> run(const BroadcastRank& broadcast_rank,
                                 const WeightManifest& manifest, const Parts& parts);

 private:
  [[nodiscard]] Seconds timeout() const { return Seconds(machine_info_.heartbeat_timeout_s); }
  void join(const BroadcastRank& broadcast_rank, int64_t shards);
  void move_buffers(const WeightManifest& manifest, const Parts& parts);
  void leave();

  /// Makes the call on a thread of its own, and abandons it if it takes twice its timeout.
  void call_with_deadline(Seconds timeout, std::function<void()> call);

  MachineInfo machine_info_;
  at::Device device_;
  std::optional<int64_t> group_id_;
  std::map<size_t, ProcessGroup> groups_;  // by shard: a rank's own, or all of them on a worker
  bool is_stuck_ = false;
};

}  // namespace cohort::comm
