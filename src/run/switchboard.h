#pragma once

#include <deque>
#include <optional>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "comm/socket.h"

namespace cohort::run {

/// The coordinator's socket, by the peers' names. A peer's first message is its one Hello, and Lost
/// follows when its connection ends. Whoever is not admitted is told why, and not heard.
class Switchboard {
 public:
  Switchboard(const comm::Listening& listening, bool takes_joiners);

  [[nodiscard]] int64_t port() const { return router_.port(); }
  [[nodiscard]] std::vector<std::string> names() const;

  /// Admits one peer that greets with this name.
  void expect(const std::string& name) { expected_.insert(name); }

  /// Nothing more is heard from it, not even Lost.
  void forget(const std::string& name);

  /// A message for a peer that has gone is dropped.
  void send(comm::Envelope envelope);

  /// It may return nothing before the timeout has passed.
  std::optional<comm::Envelope> receive(comm::Seconds timeout);

 private:
  std::optional<comm::Envelope> greet(const comm::Envelope& stranger);
  void probe_all();

  comm::Router router_;
  bool takes_joiners_;
  int64_t joiners_ = 0;
  std::set<std::string> expected_;
  std::unordered_map<std::string, std::string> connections_;  // by name
  std::unordered_map<std::string, std::string> names_;        // by connection
  std::deque<std::string> lost_;
  comm::Clock::time_point last_probe_;
};

}  // namespace cohort::run
