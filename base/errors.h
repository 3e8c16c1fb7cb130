#pragma once

#include <fmt/format.h>
#include <csignal>
#include <stdexcept>
#include <string>

/// The errors that decide a command's exit status. Any other exception gives kFailed.
namespace cohort {

constexpr int kFailed = 1;
constexpr int kBadInput = 2;

/// An error that sets the command's exit status.
struct ExitError : std::runtime_error {
  ExitError(int exit_status, const std::string& text)
      : std::runtime_error(text), status(exit_status) {}
  int status;
};

/// The user's files, settings or arguments are at fault. The text names the cause and a remedy.
struct BadInput : ExitError {
  explicit BadInput(const std::string& text) : ExitError(kBadInput, text) {}
};

/// A signal ended the command.
struct Interrupted : ExitError {
  explicit Interrupted(int signal)
      : ExitError(128 + signal, signal == SIGINT ? "Interrupted."
                                                 : fmt::format("Stopped by signal {}.", signal)) {}
};

inline int exit_status_of(const std::exception& error) {
  const auto* exit_error = dynamic_cast<const ExitError*>(&error);
  return exit_error != nullptr ? exit_error->status : kFailed;
}

}  // namespace cohort
