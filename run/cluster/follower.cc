#include "run/cluster/follower.h"

#include "base/errors.h"
#include "base/signals.h"
#include "comm/protocol/peer_names.h"
#include "run/cluster/local_processes.h"
#include "run/cluster/rendezvous_file.h"

namespace cohort::run {
namespace {

using namespace std::chrono_literals;

/// Starts processes on request, and reports lost ones and signals, until the run ends.
comm::RunEnded serve_first_machine(comm::Dealer& socket, LocalProcesses& processes,
                                   const Signals& signals) {
  for (bool has_reported_signal = false;;) {
    for (const comm::Lost& lost : processes.take_lost()) socket.send(lost);
    // The ranks here must live on until the checkpoint is written.
    if (const auto number = signals.received();
        number && !std::exchange(has_reported_signal, true)) {
      socket.send(comm::SignalReceived{*number});
    }
    const auto message = socket.receive(50ms);
    if (!message) continue;
    if (const auto* run_ended = std::get_if<comm::RunEnded>(&*message)) return *run_ended;
    if (const auto* refusal = std::get_if<comm::Failure>(&*message))
      return {kBadInput, refusal->text};
    processes.start(std::get<comm::StartProcess>(*message));
  }
}

}  // namespace

void follow_first_machine(const Config& config, const Launch& launch) {
  const comm::TcpEndpoint tcp = RendezvousFile::await(config, launch);
  const Seconds heartbeat_timeout(config.heartbeat_timeout_s);
  const Signals signals(/*needs_parent=*/true);
  LocalProcesses processes(heartbeat_timeout, tcp);
  comm::Dealer socket(tcp, heartbeat_timeout);
  socket.send(comm::Hello{comm::machine_name(launch.machine)});
  const std::string first_host = resolve_host(tcp.place.host);
  const std::string host = own_address_towards(first_host);
  socket.send(comm::MachineJoined{processes.folder(), host, first_host});
  try {
    const auto [status, text] = serve_first_machine(socket, processes, signals);
    if (status != 0) throw ExitError(static_cast<int>(status), text);
  } catch (const comm::Disconnected&) {
    throw std::runtime_error(fmt::format("{} lost the first machine, at {}.",
                                         comm::machine_name(launch.machine), tcp.place.text()));
  }
}

}  // namespace cohort::run
