#pragma once

#include <sys/types.h>

#include <map>
#include <optional>

namespace cohort {

/// While this object lives, SIGINT, SIGTERM and SIGHUP are only recorded, for the owner to poll
/// with received(). A SIGINT that comes over a second after the first signal still ends the process
/// at once.
class Signals {
 public:
  /// With `needs_parent`, the death of the parent counts as SIGHUP. torchrun leaves its processes
  /// behind when it is killed.
  explicit Signals(bool needs_parent);
  Signals(const Signals&) = delete;
  Signals& operator=(const Signals&) = delete;
  ~Signals();

  [[nodiscard]] std::optional<int> received() const;

 private:
  std::map<int, void (*)(int)> previous_;
  std::optional<pid_t> parent_;
};

}  // namespace cohort
