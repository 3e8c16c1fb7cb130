#pragma once

#include <chrono>
#include <filesystem>
#include <format>
#include <map>
#include <stdexcept>
#include <string>

#include "comm/socket.h"
#include "run/child.h"

namespace cohort::run {

struct Interrupted : std::runtime_error {
  explicit Interrupted(int number)
      : std::runtime_error(std::format("Stopped by signal {}.", number)), signal(number) {}
  int signal;
};

/// A run's child processes, and the socket that reaches them. None outlives this object.
class Peers {
 public:
  /// Starts the text worker and the rank, and waits until both have greeted. From here on SIGINT,
  /// SIGTERM and SIGHUP make receive() throw Interrupted.
  explicit Peers(std::chrono::duration<double> timeout);

  void send(const comm::Envelope& envelope) { router_.send(envelope); }

  /// Throws if a peer reports a failure or dies, or if all are silent for the timeout, which is
  /// then blamed on `awaited`. Bad input is a std::invalid_argument.
  comm::Envelope receive(const std::string& awaited);

  template <typename Answer>
  Answer ask(const std::string& peer, comm::Message request) {
    send({peer, std::move(request)});
    return std::get<Answer>(receive(peer).message);
  }

  /// Lets the peers exit by themselves, so that users' exit handlers run.
  void stop();

 private:
  /// Only this user can enter it, and so reach the socket inside.
  struct PrivateFolder {
    PrivateFolder();
    PrivateFolder(const PrivateFolder&) = delete;
    PrivateFolder& operator=(const PrivateFolder&) = delete;
    ~PrivateFolder();
    std::filesystem::path path;
  };

  std::chrono::duration<double> timeout_;
  PrivateFolder folder_;
  std::string address_;
  comm::Router router_;
  std::map<std::string, Child> children_;
};

}  // namespace cohort::run
