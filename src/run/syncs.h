#pragma once

#include <optional>
#include <set>
#include <span>
#include <string>
#include <unordered_set>
#include <vector>

#include "comm/messages.h"
#include "rollout/options.h"

namespace cohort::run {

/// Brings each published version to every worker: in one round for those that are there, and by the
/// stream for one that comes in between.
class Syncs {
 public:
  Syncs(rollout::Transport transport, std::vector<comm::Envelope>& outbox);

  void join(const std::string& worker);
  void lose(const std::string& worker);

  /// Newcomers wait from pause() to resume(), so that the syncs in progress are the last of this
  /// version. It starts paused.
  void pause() { is_paused_ = true; }
  void resume();
  [[nodiscard]] bool is_quiet() const { return owing_.empty(); }

  /// Whether a worker would get the next version by the stream.
  [[nodiscard]] bool wants_deltas() const;

  /// Starts a round. There is one offer for each shard.
  void begin(int64_t version, std::span<const comm::Offer> offers);

  /// Both return false if the message does not fit.
  bool on(const std::string& peer, const comm::Ready& ready);
  bool on(const std::string& peer, const comm::Synced& synced);

  [[nodiscard]] std::vector<std::string> awaited() const;

 private:
  [[nodiscard]] bool is_member(const std::string& worker) const;
  void ask(const std::string& peer, const std::optional<comm::Seat>& seat = {});
  void note_gpu(const std::string& gpu);
  void broadcast_if_ready();

  rollout::Transport transport_;
  std::vector<comm::Envelope>& outbox_;
  comm::Manifest manifest_;
  std::set<std::string> workers_;
  std::set<std::string> newcomers_;
  bool is_paused_ = true;
  std::unordered_set<std::string> owing_;  // a Synced

  std::set<std::string> callers_;  // the members of a broadcast that has not begun
  std::unordered_set<std::string> unready_;
  int64_t group_ = 0;
  std::set<std::string> members_;  // of that group; empty if any of them has left it
  std::set<std::string> gpus_;     // of the ranks and callers of this round
  bool shares_gpu_ = false;        // NCCL refuses two members on one GPU
  int64_t failed_in_a_row_ = 0;
  bool has_failed_ = false;  // in this round
};

}  // namespace cohort::run
