#include "run/syncs.h"

#include <algorithm>
#include <utility>

#include "run/peer_names.h"

namespace cohort::run {

Syncs::Syncs(rollout::Transport transport, std::vector<comm::Envelope>& outbox)
    : transport_(transport), outbox_(outbox) {}

void Syncs::join(const std::string& worker) {
  workers_.insert(worker);
  is_paused_ ? void(newcomers_.insert(worker)) : ask(worker);
}

void Syncs::lose(const std::string& worker) {
  if (workers_.erase(worker) == 0) return;
  newcomers_.erase(worker);
  owing_.erase(worker);
  callers_.erase(worker);
  if (members_.contains(worker)) failed_in_a_row_ = 0;  // it is the likely cause
  if (unready_.erase(worker) > 0) broadcast_if_ready();
}

void Syncs::resume() {
  is_paused_ = false;
  for (const std::string& worker : std::exchange(newcomers_, {})) ask(worker);
}

bool Syncs::is_member(const std::string& worker) const {
  constexpr int64_t kMaxFailedInARow = 3;  // each costs a timeout
  using enum rollout::Transport;
  return !is_joiner(worker) && !shares_gpu_ &&
         (transport_ == kCollective ||
          (transport_ == kAuto && failed_in_a_row_ < kMaxFailedInARow));
}

bool Syncs::wants_deltas() const {
  return !std::ranges::all_of(workers_, [&](const auto& worker) { return is_member(worker); });
}

void Syncs::ask(const std::string& peer, const std::optional<comm::Seat>& seat) {
  owing_.insert(peer);
  outbox_.push_back({peer, comm::Sync{manifest_, seat}});
}

void Syncs::begin(int64_t version, std::span<const comm::Offer> offers) {
  if (offers.empty()) return;
  manifest_ = {version, offers.front().buffers};
  gpus_.clear();
  for (const comm::Offer& offer : offers) {
    note_gpu(offer.gpu);
    manifest_.shards.push_back(offer.shard);
    if (offer.group != group_) members_.clear();
  }
  newcomers_.clear();
  for (const std::string& worker : workers_) {
    if (!is_member(worker)) {
      ask(worker);
      continue;
    }
    callers_.insert(worker);
    unready_.insert(worker);
    owing_.insert(worker);
    outbox_.push_back({worker, comm::GetReady{}});
  }
}

bool Syncs::on(const std::string& peer, const comm::Ready& ready) {
  if (unready_.erase(peer) == 0) return false;
  if (ready.group != group_) members_.clear();
  note_gpu(ready.gpu);
  broadcast_if_ready();
  return true;
}

void Syncs::note_gpu(const std::string& gpu) {
  if (!gpu.empty() && !gpus_.insert(gpu).second) shares_gpu_ = true;
}

void Syncs::broadcast_if_ready() {
  if (!unready_.empty() || callers_.empty()) return;
  if (shares_gpu_) {
    for (const std::string& worker : std::exchange(callers_, {})) ask(worker);
    return;
  }
  if (callers_ != members_) ++group_;
  members_ = std::exchange(callers_, {});
  if (!std::exchange(has_failed_, false)) failed_in_a_row_ = 0;
  const int64_t shards = std::ssize(manifest_.shards);
  comm::Seat seat{group_, 0, shards + std::ssize(members_)};
  for (; seat.rank < shards; ++seat.rank) ask(rank_name(seat.rank), seat);
  for (const std::string& worker : members_) {
    ask(worker, seat);
    ++seat.rank;
  }
}

bool Syncs::on(const std::string& peer, const comm::Synced& synced) {
  if (synced.version != manifest_.version || synced.bytes < 0 ||
      synced.bytes > (int64_t{1} << 48) || callers_.contains(peer) || owing_.erase(peer) == 0) {
    return false;
  }
  if (synced.broadcast_error && !std::exchange(has_failed_, true)) ++failed_in_a_row_;
  return true;
}

std::vector<std::string> Syncs::awaited() const {
  const auto& names = unready_.empty() ? owing_ : unready_;
  return {names.begin(), names.end()};
}

}  // namespace cohort::run
