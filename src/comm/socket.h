#pragma once

#include <chrono>
#include <optional>
#include <string>
#include <zmq.hpp>

#include "comm/messages.h"

namespace cohort::comm {

/// The coordinator's socket. A send that cannot be delivered throws; nothing is dropped silently.
class Router {
 public:
  explicit Router(const std::string& address);

  void send(const Envelope& envelope);

  /// Returns nothing if the timeout passes, or a signal arrives, first.
  std::optional<Envelope> receive(std::chrono::milliseconds timeout);

 private:
  zmq::context_t context_;
  zmq::socket_t socket_;
};

/// A peer's socket. It greets the coordinator, which can address it by name from then on.
class Dealer {
 public:
  Dealer(const std::string& address, const std::string& name);

  void send(const Message& message);
  std::optional<Message> receive(std::chrono::milliseconds timeout);

 private:
  zmq::context_t context_;
  zmq::socket_t socket_;
};

}  // namespace cohort::comm
