#pragma once

#include <functional>
#include <thread>

#include "comm/socket.h"

namespace cohort::comm {

/// Answers requests on a thread of its own, whatever the process is busy with.
class Server {
 public:
  /// Listens on the local socket `name` in `machine_info.folder`, and on a free TCP port if the run
  /// has a key. An exception from `answer` goes back to the client as a Failure message.
  Server(const MachineInfo& machine_info, const std::string& name,
         std::function<Message(const Message&)> answer);

  [[nodiscard]] const Address& address() const { return address_; }

 private:
  Address address_;
  Router router_;
  std::jthread thread_;
};

/// The endpoint at which a machine reaches a server: the local socket if the server is on that
/// machine, and otherwise its TCP endpoint.
Endpoint route(const MachineInfo& from, const Address& to);

}  // namespace cohort::comm
