#include "run/follower.h"

#include "run/errors.h"
#include "run/invitation.h"
#include "run/machine.h"
#include "run/peer_names.h"
#include "run/signals.h"

namespace cohort::run {
namespace {

using namespace std::chrono_literals;

comm::Farewell obey(comm::Dealer& socket, Machine& machine, const Signals& signals) {
  for (bool has_told = false;;) {
    for (const comm::Lost& lost : machine.take_lost()) socket.send(lost);
    // The ranks here must live on until the checkpoint is written.
    if (const auto number = signals.received(); number && !std::exchange(has_told, true)) {
      socket.send(comm::Signalled{*number});
    }
    const auto message = socket.receive(50ms);
    if (!message) continue;
    if (const auto* farewell = std::get_if<comm::Farewell>(&*message)) return *farewell;
    if (const auto* refusal = std::get_if<comm::Failure>(&*message))
      return {kBadInput, refusal->text};
    machine.start(std::get<comm::Start>(*message));
  }
}

}  // namespace

void follow_first_machine(const Config& config, const Launch& launch) {
  const comm::Door door = Invitation::await(config, launch);
  const comm::Seconds heartbeat_timeout(config.heartbeat_timeout_s);
  const Signals signals(/*needs_parent=*/true);
  Machine machine(heartbeat_timeout, door);
  comm::Dealer socket(door, heartbeat_timeout);
  socket.send(comm::Hello{machine_name(launch.machine)});
  const std::string first_host = comm::resolve(door.place.host);
  const std::string host = comm::own_address_towards(first_host);
  socket.send(comm::Arrived{machine.folder(), host, first_host});
  try {
    const auto [status, text] = obey(socket, machine, signals);
    if (status != 0) throw Ending(static_cast<int>(status), text);
  } catch (const comm::Disconnected&) {
    throw std::runtime_error(fmt::format("{} lost the first machine, at {}.",
                                         machine_name(launch.machine), door.place.text()));
  }
}

}  // namespace cohort::run
