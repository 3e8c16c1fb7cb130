#include "comm/server.h"

namespace cohort::comm {
namespace {

using namespace std::chrono_literals;

ListenOptions listening_at(const MachineInfo& machine_info, const std::string& path) {
  ListenOptions listening{.path = path,
                          .heartbeat_timeout = Seconds(machine_info.heartbeat_timeout_s)};
  if (machine_info.key)
    listening.tcp = TcpEndpoint{{machine_info.listen_host}, CurveKey(*machine_info.key)};
  return listening;
}

}  // namespace

Server::Server(const MachineInfo& machine_info, const std::string& name,
               std::function<Message(const Message&)> answer)
    : address_{machine_info.machine, machine_info.folder + "/" + name, machine_info.host},
      router_(listening_at(machine_info, address_.path)) {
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

Endpoint route(const MachineInfo& from, const Address& to) {
  if (from.machine == to.machine) return to.path;
  return TcpEndpoint{{to.machine == 0 ? from.first_host : to.host, to.port},
                     CurveKey(from.key.value_or(""))};
}

}  // namespace cohort::comm
