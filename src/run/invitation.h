#pragma once

#include <filesystem>

#include "comm/socket.h"
#include "run/config.h"
#include "run/launch.h"

namespace cohort::run {

/// The first machine's address and key, in a private file beside the output. A machine that finds
/// it has thereby shown that it shares that storage. The file goes with this object.
class Invitation {
 public:
  Invitation(const Config& config, const Launch& launch, const comm::Door& door);
  Invitation(const Invitation&) = delete;
  Invitation& operator=(const Invitation&) = delete;
  ~Invitation();

  /// Waits for it on another machine. Throws std::invalid_argument if it does not come, or names a
  /// door that cannot be reached.
  static comm::Door await(const Config& config, const Launch& launch);

  /// How long the machines wait for each other.
  static comm::Seconds patience(const Config& config);

 private:
  std::filesystem::path file_;
};

}  // namespace cohort::run
