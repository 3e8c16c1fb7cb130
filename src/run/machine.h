#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "comm/socket.h"
#include "run/child.h"
#include "run/janitor.h"

namespace cohort::run {

/// One supervisor's child processes. None outlives this object.
class Machine {
 public:
  /// The children connect to `door`, or else to socket_path(). One that stays stopped for
  /// `heartbeat_timeout` is lost.
  explicit Machine(comm::Seconds heartbeat_timeout, const std::optional<comm::Door>& door = {});

  /// Only this user can enter it, and so reach the sockets inside.
  [[nodiscard]] const std::filesystem::path& folder() const { return janitor_.folder(); }
  [[nodiscard]] std::filesystem::path socket_path() const { return folder() / "socket"; }

  /// The name tells the role.
  void start(const comm::Start& request);
  void kill(const std::string& name) { children_.erase(name); }

  /// Clears away the children that have ended or frozen, and reports each once.
  std::vector<comm::Lost> take_lost();

  /// Gives the children a few seconds to exit by themselves, so that users' exit handlers run.
  void await_exits();

 private:
  comm::Seconds heartbeat_timeout_;
  Janitor janitor_;
  std::vector<std::string> joining_;  // the arguments that lead a child to the coordinator
  std::map<std::string, Child> children_;
};

}  // namespace cohort::run
