#pragma once

#include <chrono>
#include <csignal>
#include <filesystem>
#include <format>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>

#include "comm/socket.h"
#include "run/child.h"
#include "run/files.h"

namespace cohort::run {

struct Interrupted : std::runtime_error {
  explicit Interrupted(int number)
      : std::runtime_error(number == SIGINT ? "Interrupted."
                                            : std::format("Stopped by signal {}.", number)),
        signal(number) {}
  int signal;
};

/// A peer reported a failure, died, or fell silent.
struct PeerFailure : std::runtime_error {
  PeerFailure(std::string name, const comm::Failure& failure)
      : std::runtime_error(failure.text), peer(std::move(name)), bad_input(failure.bad_input) {}
  std::string peer;
  bool bad_input;
};

/// A run's child processes, and the socket that reaches them. None outlives this object.
class Peers {
 public:
  /// Starts the text worker and the ranks, and waits until all have greeted. While this object
  /// lives, SIGINT, SIGTERM and SIGHUP make receive() throw Interrupted.
  Peers(double timeout_s, int64_t ranks);

  [[nodiscard]] std::vector<std::string> names() const;

  /// Only this user can enter it, and so reach the sockets inside.
  [[nodiscard]] const std::filesystem::path& private_folder() const { return folder_.path(); }

  void send(const comm::Envelope& envelope);

  /// Throws PeerFailure. When all are silent for the timeout, it blames `awaited`.
  comm::Envelope receive(const std::string& awaited);

  template <typename Answer>
  Answer ask(const std::string& peer, comm::Message request) {
    send({peer, std::move(request)});
    return std::get<Answer>(receive(peer).message);
  }

  /// Ends the text worker and ignores further signals, so that nothing disturbs a last save.
  void wind_down();

  /// Lets the peers exit by themselves, so that users' exit handlers run.
  void stop();

 private:
  /// Holds signals back for receive().
  struct SignalGuard {
    SignalGuard();
    SignalGuard(const SignalGuard&) = delete;
    SignalGuard& operator=(const SignalGuard&) = delete;
    ~SignalGuard();
    std::map<int, void (*)(int)> previous;
  };

  /// Throws for a peer that has died, or does so within `patience`.
  void check_children(std::chrono::milliseconds patience = {}) const;

  std::chrono::duration<double> timeout_;
  bool winding_down_ = false;
  SignalGuard signals_;
  Scratch folder_;
  std::string address_;
  comm::Router router_;
  std::map<std::string, Child> children_;
};

}  // namespace cohort::run
