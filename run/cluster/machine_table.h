#pragma once

#include <optional>
#include <string>
#include <vector>

#include "comm/socket.h"
#include "run/cluster/launch.h"
#include "run/config/config.h"

namespace cohort::run {

/// The addresses of a run's machines, as the first one gathers them.
class MachineTable {
 public:
  /// `folder` holds the first machine's local sockets. Without a key there are no TCP sockets.
  MachineTable(const Config& config, const Launch& launch, const std::optional<comm::CurveKey>& key,
               const std::string& folder);

  /// The options for the coordinator's socket, whose local endpoint is at `path`.
  [[nodiscard]] comm::ListenOptions listening(const std::string& path) const;

  /// The coordinator's TCP endpoint as other machines reach it, given the port that it has bound.
  [[nodiscard]] std::optional<comm::TcpEndpoint> tcp(int64_t port) const;

  void add(int64_t machine, const comm::MachineJoined& arrived);

  /// The addresses that a process on that machine needs. `machine` is -1 for a worker that a user
  /// added.
  [[nodiscard]] comm::MachineInfo of(int64_t machine) const;

 private:
  const Config& config_;
  std::optional<comm::TcpEndpoint> tcp_;
  std::string own_name_;
  std::vector<comm::MachineInfo> machines_;  // by machine
};

}  // namespace cohort::run
