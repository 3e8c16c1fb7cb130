#pragma once

#include <optional>
#include <string>
#include <vector>

#include "comm/socket.h"
#include "run/config.h"
#include "run/launch.h"

namespace cohort::run {

/// The addresses of a run's machines, as the first one gathers them.
class Sites {
 public:
  /// `folder` is the first machine's, for its local sockets. Without a key it has no others.
  Sites(const Config& config, const Launch& launch, const std::optional<comm::Key>& key,
        const std::string& folder);

  /// For the coordinator's socket.
  [[nodiscard]] comm::Listening listening(const std::string& path) const;

  /// That socket as other machines name it, once it has its port.
  [[nodiscard]] std::optional<comm::Door> door(int64_t port) const;

  void add(int64_t machine, const comm::Arrived& arrived);

  /// `machine` is -1 for a joiner.
  [[nodiscard]] comm::Site of(int64_t machine) const;

 private:
  const Config& config_;
  std::optional<comm::Door> door_;
  std::string own_name_;
  std::vector<comm::Site> sites_;  // by machine
};

}  // namespace cohort::run
