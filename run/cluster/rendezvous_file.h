#pragma once

#include <filesystem>

#include "comm/socket.h"
#include "run/cluster/launch.h"
#include "run/config/config.h"

namespace cohort::run {

/// A private file beside the output folder, from which the other machines learn the first machine's
/// address and key. Finding it also proves that they share that storage. The destructor deletes it.
class RendezvousFile {
 public:
  RendezvousFile(const Config& config, const Launch& launch, const comm::TcpEndpoint& tcp);
  RendezvousFile(const RendezvousFile&) = delete;
  RendezvousFile& operator=(const RendezvousFile&) = delete;
  ~RendezvousFile();

  /// Waits for the file on another machine. Throws BadInput if it does not appear, or names a TCP
  /// endpoint that cannot be reached.
  static comm::TcpEndpoint await(const Config& config, const Launch& launch);

  /// How long the machines wait for each other.
  static Seconds timeout(const Config& config);

 private:
  std::filesystem::path file_;
};

}  // namespace cohort::run
