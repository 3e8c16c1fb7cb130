#pragma once

#include <fmt/format.h>
#include <csignal>
#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>

namespace cohort::run {

constexpr int kFailed = 1;
constexpr int kBadInput = 2;

/// An error with an exit status of its own.
struct Ending : std::runtime_error {
  Ending(int exit_status, const std::string& text)
      : std::runtime_error(text), status(exit_status) {}
  int status;
};

struct Interrupted : Ending {
  explicit Interrupted(int signal)
      : Ending(128 + signal,
               signal == SIGINT ? "Interrupted." : fmt::format("Stopped by signal {}.", signal)) {}
};

/// A peer that the run cannot do without reported a failure, died, or fell silent.
struct PeerFailure : Ending {
  PeerFailure(const std::string& text, bool spares_ranks, int exit_status = kFailed)
      : Ending(exit_status, text), ranks_can_save(spares_ranks) {}
  bool ranks_can_save;
  std::optional<int64_t> unsound_version;  // as in comm::Failure
};

inline int exit_status_of(const std::exception& error) {
  if (const auto* ending = dynamic_cast<const Ending*>(&error)) return ending->status;
  return dynamic_cast<const std::invalid_argument*>(&error) != nullptr ? kBadInput : kFailed;
}

}  // namespace cohort::run
