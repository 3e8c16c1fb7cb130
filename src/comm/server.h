#pragma once

#include <functional>
#include <thread>

#include "comm/socket.h"

namespace cohort::comm {

/// Answers requests on a thread of its own, whatever the process is busy with.
class Server {
 public:
  /// What `answer` throws goes back as a Failure. The server listens in the site's folder under
  /// `name`, and on a free port if the site has a key.
  Server(const Site& site, const std::string& name, std::function<Message(const Message&)> answer);

  [[nodiscard]] const Address& address() const { return address_; }

 private:
  Address address_;
  Router router_;
  std::jthread thread_;
};

/// The way from a site to a server: its local socket on the same machine, and otherwise its door.
Endpoint route(const Site& from, const Address& to);

}  // namespace cohort::comm
