#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <zmq.hpp>

#include "comm/clock.h"
#include "comm/codec.h"
#include "comm/key.h"
#include "comm/messages.h"
#include "comm/network.h"

namespace cohort::comm {

/// A TCP port. None is opened or dialled without a key.
struct Door {
  Door(HostPort where, Key run_key) : place(std::move(where)), key(std::move(run_key)) {}

  HostPort place;
  Key key;
};

struct Listening {
  std::string path;  // of a local socket, in a folder that only this user can enter
  std::optional<Door> door;
  Seconds heartbeat_timeout{15};
  int64_t max_bytes = 1 << 20;  // of a message through the door; a larger one ends its connection
};

/// A socket that many connect to. It names each connection anew, so a peer that comes back is a
/// stranger. ZeroMQ's own thread answers heartbeats: they drop a frozen peer, and spare a busy one.
class Router {
 public:
  explicit Router(const Listening& listening);
  Router(const Router&) = delete;
  Router& operator=(const Router&) = delete;
  ~Router();

  /// 0 without a door.
  [[nodiscard]] int64_t port() const { return port_; }

  /// Both return false if the connection has ended. Neither waits.
  bool send(const Envelope& envelope);
  bool probe(const std::string& peer) { return send_frame(peer, ""); }

  /// Returns nothing if the timeout passes, or a signal arrives, first. A malformed message comes
  /// as a Failure of its sender.
  std::optional<Envelope> receive(Seconds timeout);

 private:
  class Doorkeeper;

  bool send_frame(const std::string& peer, std::string_view bytes);

  zmq::context_t context_;
  std::unique_ptr<Doorkeeper> doorkeeper_;
  zmq::socket_t socket_;
  int64_t port_ = 0;
};

/// The path of a local socket, or a door.
using Endpoint = std::variant<std::string, Door>;

struct Disconnected : std::runtime_error {
  explicit Disconnected(bool was_rejected)
      : std::runtime_error(was_rejected ? "The key was refused." : "The connection was lost."),
        rejected(was_rejected) {}
  bool rejected;
};

/// One connection to a Router. It is never resumed, since messages would be missing unnoticed.
class Dealer {
 public:
  /// With `patience`, the connection counts as lost when the other end is silent that long.
  explicit Dealer(const Endpoint& endpoint, std::optional<Seconds> patience = {});
  Dealer(const Dealer&) = delete;
  Dealer& operator=(const Dealer&) = delete;
  ~Dealer();

  void send(const Message& message);

  /// Throws Disconnected once the connection has ended and its messages are read.
  std::optional<Message> receive(Seconds timeout);

  [[nodiscard]] bool has_ended() {
    follow_monitor();
    return ended_;
  }

  /// Throws std::runtime_error if the answer is late, a Failure or of another type.
  /// `meanwhile` is called a few times a second.
  template <typename Answer>
  Answer await(Seconds timeout, const std::function<void()>& meanwhile = [] {}) {
    std::optional<Message> message;
    for (const auto began = Clock::now(); !message && Clock::now() - began < timeout; meanwhile()) {
      message = receive(Seconds(0.2));
    }
    if (!message) throw std::runtime_error("No answer came in time.");
    if (auto* answer = std::get_if<Answer>(&*message)) return std::move(*answer);
    const auto* failure = std::get_if<Failure>(&*message);
    throw std::runtime_error(failure != nullptr ? failure->text : "The wrong answer came.");
  }

 private:
  void follow_monitor();

  zmq::context_t context_;
  zmq::socket_t socket_;
  zmq::socket_t monitor_;
  std::optional<Seconds> patience_;
  Clock::time_point began_ = Clock::now();
  bool admitted_ = false;
  bool ended_ = false;
};

}  // namespace cohort::comm
