#pragma once

#include <optional>
#include <set>
#include <span>
#include <string>
#include <unordered_set>
#include <vector>

#include "comm/protocol/message.h"
#include "rollout/options.h"

namespace cohort::run {

/// Brings each published version of the weights to every rollout worker, in one round per version.
///
/// Workers that the run started get the weights by a Gloo or NCCL broadcast. begin() sends each of
/// them GetReady. When all have answered Ready, they and the ranks that hold the shards get a Sync
/// with their rank in the broadcast group, and each answers Synced. The broadcast group is reused
/// while it has the same members and none has left it. Otherwise it gets a new id and is formed
/// anew.
///
/// Any other worker gets a Sync at once, and fetches the weights over the ZeroMQ transport. That
/// goes for workers that users added, and for one that joins between rounds. It goes for all
/// workers under `rollout.sync: zmq`, once two members share a GPU, and under `auto` after three
/// failed broadcasts in a row.
class WeightSyncs {
 public:
  WeightSyncs(rollout::Transport transport, std::vector<comm::Envelope>& outbox);

  void join(const std::string& worker);
  void lose(const std::string& worker);

  /// Makes workers that join wait until resume(), so that the syncs in progress are the last of
  /// this version. A new object is paused.
  void pause() { is_paused_ = true; }
  void resume();
  /// Whether no sync is in progress.
  [[nodiscard]] bool is_quiet() const { return awaiting_reply_.empty(); }

  /// Whether any worker would fetch the next version over ZeroMQ, where deltas save bytes.
  [[nodiscard]] bool wants_deltas() const;

  /// Starts a round, given one manifest for each shard.
  void begin(int64_t version, std::span<const comm::ShardManifest> shard_manifests);

  /// Records that a worker is ready for the broadcast. Returns false if that is unexpected.
  bool on(const std::string& peer, const comm::Ready& ready);
  /// Records that a peer has finished its sync. Returns false if that is unexpected or malformed.
  bool on(const std::string& peer, const comm::Synced& synced);

  [[nodiscard]] std::vector<std::string> awaited() const;

 private:
  [[nodiscard]] bool uses_broadcast(const std::string& worker) const;
  void send_sync(const std::string& peer,
                 const std::optional<comm::BroadcastRank>& broadcast_rank = {});
  void note_gpu(const std::string& gpu);
  void broadcast_if_ready();

  rollout::Transport transport_;
  std::vector<comm::Envelope>& outbox_;
  comm::WeightManifest manifest_;
  std::set<std::string> workers_;
  std::set<std::string> newcomers_;  // workers that joined during the pause
  bool is_paused_ = true;
  std::unordered_set<std::string> awaiting_reply_;  // peers whose Synced is still to come

  std::set<std::string> pending_members_;    // the workers of a broadcast that has not begun
  std::unordered_set<std::string> unready_;  // workers whose Ready is still to come
  int64_t broadcast_group_ = 0;              // the id of the last broadcast group
  std::set<std::string> members_;            // its workers; empty if any member has left it
  std::set<std::string> gpus_;               // the UUIDs of this round's members' GPUs
  bool shares_gpu_ = false;                  // NCCL refuses two members on one GPU
  int64_t failed_in_a_row_ = 0;
  bool has_failed_ = false;  // the last broadcast has failed
};

}  // namespace cohort::run
