#pragma once

#include <deque>
#include <optional>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "comm/socket.h"

namespace cohort::run {

/// The coordinator's socket, on which peers are addressed by name. A peer's first message must be
/// its only Hello, and receive() returns a Lost message when its connection ends. A peer that is
/// not admitted is told why, and its messages are dropped.
class PeerRouter {
 public:
  /// With `takes_joiners`, it also admits the rollout workers that users add, and names them.
  PeerRouter(const comm::ListenOptions& listening, bool takes_joiners);

  [[nodiscard]] int64_t port() const { return router_.port(); }
  [[nodiscard]] std::vector<std::string> names() const;

  /// Admits one peer whose Hello has this name.
  void expect(const std::string& name) { expected_.insert(name); }

  /// Drops a peer. receive() returns nothing more from it, not even Lost.
  void forget(const std::string& name);

  /// A message for a peer that has gone is dropped.
  void send(comm::Envelope envelope);

  /// Returns the next message. It may return nothing even before the timeout has passed.
  std::optional<comm::Envelope> receive(Seconds timeout);

 private:
  std::optional<comm::Envelope> admit(const comm::Envelope& first_message);
  void probe_all();

  comm::Router router_;
  bool takes_joiners_;
  int64_t joiners_ = 0;
  std::set<std::string> expected_;
  std::unordered_map<std::string, std::string> connections_;  // by name
  std::unordered_map<std::string, std::string> names_;        // by connection
  std::deque<std::string> lost_;
  Clock::time_point last_probe_;
};

}  // namespace cohort::run
