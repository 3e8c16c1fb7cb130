#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <zmq.hpp>

#include "base/clock.h"
#include "base/network.h"
#include "comm/codec.h"
#include "comm/curve_key.h"
#include "comm/protocol/message.h"

namespace cohort::comm {

/// A TCP address and the run's key. No TCP socket listens or connects without a key.
struct TcpEndpoint {
  TcpEndpoint(HostPort where, CurveKey run_key)
      : place(std::move(where)), key(std::move(run_key)) {}

  HostPort place;
  CurveKey key;
};

struct ListenOptions {
  std::string path;  // of a local socket, in a folder that only this user can enter
  std::optional<TcpEndpoint> tcp;
  Seconds heartbeat_timeout{15};
  int64_t max_bytes = 1 << 20;  // the limit on a TCP message; a larger one ends its connection
};

/// A ZeroMQ ROUTER socket, which many peers connect to. A peer that reconnects gets a new identity.
/// ZeroMQ's own thread answers heartbeats, so they drop a frozen peer but not a busy one.
class Router {
 public:
  explicit Router(const ListenOptions& listening);
  Router(const Router&) = delete;
  Router& operator=(const Router&) = delete;
  ~Router();

  /// The TCP port, or 0 without a TCP endpoint.
  [[nodiscard]] int64_t port() const { return port_; }

  /// Sends without waiting. Returns false if the peer's connection has ended.
  bool send(const Envelope& envelope);
  /// Returns whether the peer is still connected, by sending an empty frame that it ignores.
  bool probe(const std::string& peer) { return send_frame(peer, ""); }

  /// Returns nothing if the timeout passes, or a signal arrives, first. A malformed message comes
  /// as a Failure of its sender.
  std::optional<Envelope> receive(Seconds timeout);

 private:
  class ZapHandler;

  bool send_frame(const std::string& peer, std::string_view bytes);

  zmq::context_t context_;
  std::unique_ptr<ZapHandler> zap_handler_;
  zmq::socket_t socket_;
  int64_t port_ = 0;
};

/// The path of a local socket, or a TCP endpoint.
using Endpoint = std::variant<std::string, TcpEndpoint>;

/// A connection has ended. `rejected` means that it ended before the handshake succeeded.
struct Disconnected : std::runtime_error {
  explicit Disconnected(bool was_rejected)
      : std::runtime_error(was_rejected ? "The key was refused." : "The connection was lost."),
        rejected(was_rejected) {}
  bool rejected;
};

/// A ZeroMQ DEALER socket: one connection to a Router. A connection that ends is never resumed,
/// since messages could have been lost unnoticed.
class Dealer {
 public:
  /// With `silence_timeout`, the connection counts as lost when the other end is silent that long.
  explicit Dealer(const Endpoint& endpoint, std::optional<Seconds> silence_timeout = {});
  Dealer(const Dealer&) = delete;
  Dealer& operator=(const Dealer&) = delete;
  ~Dealer();

  void send(const Message& message);

  /// Throws Disconnected once the connection has ended and its messages are read.
  std::optional<Message> receive(Seconds timeout);

  [[nodiscard]] bool has_ended() {
    read_monitor_events();
    return ended_;
  }

  /// Waits for the next message, and calls `meanwhile` a few times a second. Throws
  /// std::runtime_error if the message is late, a Failure or not an `Answer`.
  template <typename Answer>
  Answer await(Seconds timeout, const std::function<void()>& meanwhile = [] {}) {
    std::optional<Message> message;
    for (const auto began = Clock::now(); !message && Clock::now() - began < timeout; meanwhile()) {
      message = receive(Seconds(0.2));
    }
    if (!message) throw std::runtime_error("No answer came in time.");
    if (auto* answer = std::get_if<Answer>(&*message)) return std::move(*answer);
    const auto* failure = std::get_if<Failure>(&*message);
    throw std::runtime_error(failure != nullptr ? failure->text
                                                : "An answer of the wrong type came.");
  }

 private:
  void read_monitor_events();

  zmq::context_t context_;
  zmq::socket_t socket_;
  zmq::socket_t monitor_;
  std::optional<Seconds> silence_timeout_;
  Clock::time_point began_ = Clock::now();
  bool admitted_ = false;
  bool ended_ = false;
};

}  // namespace cohort::comm
