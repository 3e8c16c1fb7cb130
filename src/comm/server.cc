#include "comm/server.h"

namespace cohort::comm {
namespace {

using namespace std::chrono_literals;

Listening listening_at(const Site& site, const std::string& path) {
  Listening listening{.path = path, .heartbeat_timeout = Seconds(site.heartbeat_timeout_s)};
  if (site.key) listening.door = Door{{site.listen_host}, Key(*site.key)};
  return listening;
}

}  // namespace

Server::Server(const Site& site, const std::string& name,
               std::function<Message(const Message&)> answer)
    : address_{site.machine, site.folder + "/" + name, site.host},
      router_(listening_at(site, address_.path)) {
  address_.port = router_.port();
  thread_ = std::jthread([this, answer = std::move(answer)](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      const auto request = router_.receive(50ms);
      if (!request) continue;
      try {
        router_.send({request->peer, answer(request->message)});
      } catch (const std::exception& error) {
        router_.send({request->peer, Failure{.text = error.what()}});
      }
    }
  });
}

Endpoint route(const Site& from, const Address& to) {
  if (from.machine == to.machine) return to.path;
  return Door{{to.machine == 0 ? from.first_host : to.host, to.port}, Key(from.key.value_or(""))};
}

}  // namespace cohort::comm
