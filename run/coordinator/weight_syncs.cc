#include "run/coordinator/weight_syncs.h"

#include <algorithm>
#include <utility>

#include "comm/protocol/peer_names.h"

namespace cohort::run {

WeightSyncs::WeightSyncs(rollout::Transport transport, std::vector<comm::Envelope>& outbox)
    : transport_(transport), outbox_(outbox) {}

void WeightSyncs::join(const std::string& worker) {
  workers_.insert(worker);
  if (is_paused_) {
    newcomers_.insert(worker);
  } else {
    send_sync(worker);
  }
}

void WeightSyncs::lose(const std::string& worker) {
  if (workers_.erase(worker) == 0) return;
  newcomers_.erase(worker);
  awaiting_reply_.erase(worker);
  pending_members_.erase(worker);
  if (members_.contains(worker)) failed_in_a_row_ = 0;  // it is the likely cause
  if (unready_.erase(worker) > 0) broadcast_if_ready();
}

void WeightSyncs::resume() {
  is_paused_ = false;
  for (const std::string& worker : std::exchange(newcomers_, {})) send_sync(worker);
}

bool WeightSyncs::uses_broadcast(const std::string& worker) const {
  constexpr int64_t kMaxFailedInARow = 3;  // each costs a timeout
  using enum rollout::Transport;
  return !comm::is_joiner(worker) && !shares_gpu_ &&
         (transport_ == kCollective ||
          (transport_ == kAuto && failed_in_a_row_ < kMaxFailedInARow));
}

bool WeightSyncs::wants_deltas() const {
  return !std::ranges::all_of(workers_, [&](const auto& worker) { return uses_broadcast(worker); });
}

void WeightSyncs::send_sync(const std::string& peer,
                            const std::optional<comm::BroadcastRank>& broadcast_rank) {
  awaiting_reply_.insert(peer);
  outbox_.push_back({peer, comm::Sync{manifest_, broadcast_rank}});
}

void WeightSyncs::begin(int64_t version, std::span<const comm::ShardManifest> shard_manifests) {
  if (shard_manifests.empty()) return;
  manifest_ = {version, shard_manifests.front().buffers};
  gpus_.clear();
  for (const comm::ShardManifest& shard_manifest : shard_manifests) {
    note_gpu(shard_manifest.gpu);
    manifest_.shards.push_back(shard_manifest.shard);
    if (shard_manifest.broadcast_group != broadcast_group_) members_.clear();
  }
  newcomers_.clear();
  for (const std::string& worker : workers_) {
    if (!uses_broadcast(worker)) {
      send_sync(worker);
      continue;
    }
    pending_members_.insert(worker);
    unready_.insert(worker);
    awaiting_reply_.insert(worker);
    outbox_.push_back({worker, comm::GetReady{}});
  }
}

bool WeightSyncs::on(const std::string& peer, const comm::Ready& ready) {
  if (unready_.erase(peer) == 0) return false;
  if (ready.broadcast_group != broadcast_group_) members_.clear();
  note_gpu(ready.gpu);
  broadcast_if_ready();
  return true;
}

void WeightSyncs::note_gpu(const std::string& gpu) {
  if (!gpu.empty() && !gpus_.insert(gpu).second) shares_gpu_ = true;
}

void WeightSyncs::broadcast_if_ready() {
  if (!unready_.empty() || pending_members_.empty()) return;
  if (shares_gpu_) {
    for (const std::string& worker : std::exchange(pending_members_, {})) send_sync(worker);
    return;
  }
  if (pending_members_ != members_) ++broadcast_group_;
  members_ = std::exchange(pending_members_, {});
  if (!std::exchange(has_failed_, false)) failed_in_a_row_ = 0;
  const int64_t shards = std::ssize(manifest_.shards);
  comm::BroadcastRank broadcast_rank{broadcast_group_, 0, shards + std::ssize(members_)};
  for (; broadcast_rank.rank < shards; ++broadcast_rank.rank)
    send_sync(comm::rank_name(broadcast_rank.rank), broadcast_rank);
  for (const std::string& worker : members_) {
    send_sync(worker, broadcast_rank);
    ++broadcast_rank.rank;
  }
}

bool WeightSyncs::on(const std::string& peer, const comm::Synced& synced) {
  if (synced.version != manifest_.version || synced.bytes < 0 ||
      synced.bytes > (int64_t{1} << 48) || pending_members_.contains(peer) ||
      awaiting_reply_.erase(peer) == 0) {
    return false;
  }
  if (synced.broadcast_error && !std::exchange(has_failed_, true)) ++failed_in_a_row_;
  return true;
}

std::vector<std::string> WeightSyncs::awaited() const {
  const auto& names = unready_.empty() ? awaiting_reply_ : unready_;
  return {names.begin(), names.end()};
}

}  // namespace cohort::run
