#pragma once

#include <sys/types.h>

#include <chrono>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "comm/clock.h"

namespace cohort::run {

/// A process in a session of its own, so that the terminal's signals reach only its supervisor.
/// It dies with the thread that started it, which must therefore be the main thread.
class Child {
 public:
  enum class Output : uint8_t { kShared, kToErrors };

  /// `variables` are set on top of this process's environment.
  explicit Child(std::vector<std::string> command,
                 const std::map<std::string, std::string>& variables = {},
                 Output output = Output::kShared);
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;

  /// Kills the process and all that it started.
  ~Child();

  /// As the first word of a command.
  static std::string own_program();

  /// Waits up to `timeout`, and says how the process ended if it has.
  [[nodiscard]] std::optional<std::string> ending(std::chrono::milliseconds timeout = {}) const;

  /// Unset while it runs, and when a signal ended it.
  [[nodiscard]] std::optional<int> exit_status() const;

  void signal(int number) const;

  /// How long it has been stopped, by SIGSTOP or the like, since a call first found it so.
  comm::Seconds stopped_for();

 private:
  pid_t pid_;
  std::optional<comm::Waited> stopped_;
};

/// Puts another program in this process's place.
[[noreturn]] void become(std::vector<std::string> command,
                         const std::map<std::string, std::string>& variables);

}  // namespace cohort::run
