#pragma once

#include <sys/types.h>

#include <chrono>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/clock.h"

namespace cohort {

/// A child process in a session of its own, so that the terminal's signals reach only its parent.
/// It dies with the thread that started it, which must therefore be the main thread.
class Child {
 public:
  /// Where the child's standard output goes: to this process's standard output, or standard error.
  enum class Output : uint8_t { kShared, kToErrors };

  /// `variables` are set on top of this process's environment.
  explicit Child(std::vector<std::string> command,
                 const std::map<std::string, std::string>& variables = {},
                 Output output = Output::kShared);
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;

  /// Kills the process and all that it started.
  ~Child();

  /// The name of the running program, for use as the first word of a command.
  static std::string own_program();

  /// Waits up to `timeout`, and says how the process ended if it has.
  [[nodiscard]] std::optional<std::string> ending(std::chrono::milliseconds timeout = {}) const;

  /// The exit status. Unset while the process runs, and if a signal killed it.
  [[nodiscard]] std::optional<int> exit_status() const;

  void signal(int number) const;

  /// How long the process has been suspended (by SIGSTOP, say), since a call first found it so.
  Seconds stopped_for();

 private:
  pid_t pid_;
  std::optional<WaitTimer> stopped_;
};

/// Replaces this process with another program. `variables` are added to the environment.
[[noreturn]] void exec_program(std::vector<std::string> command,
                               const std::map<std::string, std::string>& variables);

}  // namespace cohort
