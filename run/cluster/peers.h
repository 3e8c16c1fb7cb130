#pragma once

#include <deque>
#include <functional>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "base/signals.h"
#include "comm/store.h"
#include "run/cluster/fault_policy.h"
#include "run/cluster/launch.h"
#include "run/cluster/local_processes.h"
#include "run/cluster/machine_table.h"
#include "run/cluster/peer_router.h"
#include "run/config/plan.h"

namespace cohort::run {

/// The first supervisor's connections to all processes of a run, on all machines. It starts them,
/// passes on their messages, and acts on faults as the FaultPolicy says: it replaces a lost rollout
/// worker, and throws PeerFailure for any other fault.
class Peers {
 public:
  /// Returns the names of the peers that the run is waiting for.
  using Awaited = std::function<std::vector<std::string>()>;

  /// Listens on a local socket, and with a key on a TCP port too. While this object lives, SIGINT,
  /// SIGTERM and SIGHUP on any machine make receive() throw Interrupted.
  Peers(const RunPlan& plan, const Launch& launch, const std::optional<comm::CurveKey>& key);

  /// Waits for the other machines' supervisors.
  void meet_machines();

  /// Starts all processes, and waits until the text worker and the ranks have connected.
  void start();

  [[nodiscard]] bool on_gpus() const { return on_gpus_; }
  [[nodiscard]] int64_t machines() const { return launch_.machines; }

  /// A temporary folder that is removed however the run ends.
  [[nodiscard]] const std::filesystem::path& private_folder() const { return processes_.folder(); }

  /// Where workers can join, if the run has a key.
  [[nodiscard]] const std::optional<comm::TcpEndpoint>& tcp() const { return tcp_; }
  [[nodiscard]] comm::MachineInfo machine_info_of(const std::string& name) const;

  /// From now on receive() also returns the rollout workers' messages, which it has held back.
  void admit_workers() { admits_workers_ = true; }

  void send(comm::Envelope envelope) { router_.send(std::move(envelope)); }

  /// Returns the next message. After `timeout_s` of silence it replaces the awaited peers if all
  /// are rollout workers, and otherwise throws PeerFailure.
  /// `meanwhile` is called many times a second.
  comm::Envelope receive(const Awaited& awaited, const std::function<void()>& meanwhile = [] {});

  /// Has the first `shards` ranks write their master weights, whatever else they are doing. Throws
  /// std::runtime_error if one cannot.
  void write_masters(int64_t shards, const std::string& folder);

  /// Waits for one message from each of these peers.
  void hear_from(std::set<std::string> names);

  /// Returns the answer. The text worker may have no other request in progress.
  comm::Message ask_text_worker(comm::Message request);

  /// Starts a text worker in place of the lost one, and waits until it has connected.
  void restart_text_worker();

  /// Treats a rollout worker as lost, and starts its replacement. receive() then returns its Lost.
  void dismiss(const comm::Lost& worker);

  /// Throws Interrupted if a signal has come.
  void check_signals() const;

  /// Prepares for a last save: from now on signals are ignored, and only the ranks are heard.
  /// receive() then returns a rank's Failure as a message, and a Lost for each rank whose state is
  /// gone, also if that was the fault which ends the run.
  /// If it `keeps_text_worker`, it also returns that one's losses, or a Lost for it.
  void wind_down(bool keeps_text_worker);
  /// After wind_down(), waits until the text worker has closed users' environments.
  void await_text_worker();

  /// Lets the children exit by themselves.
  void stop();

  /// Tells the other machines, and the workers that users added, how the run has ended.
  void announce_end(const comm::RunEnded& run_ended);

 private:
  void start(const comm::StartProcess& request);
  void end_text_worker();
  void forget(const std::string& name);
  comm::Message hear_from_text_worker();
  std::optional<comm::Envelope> listen(WaitTimer& silence, const Awaited& awaited);
  std::optional<comm::Envelope> poll();
  std::optional<comm::Envelope> screen_for_last_save(comm::Envelope envelope);
  std::optional<comm::Envelope> screen(comm::Envelope envelope);
  void on_silence(const std::vector<std::string>& awaited);
  [[noreturn]] void fail(FaultPolicy::Blame blame, const comm::Envelope& report);

  const RunPlan plan_;
  Launch launch_;
  Placement placement_;
  FaultPolicy faults_;
  bool on_gpus_;  // the first machine decides this for all
  Signals signals_;
  LocalProcesses processes_;
  MachineTable machines_;
  PeerRouter router_;
  std::optional<comm::TcpEndpoint> tcp_;
  comm::StoreServer store_;
  std::deque<comm::Envelope> unscreened_;  // received, but not yet checked for faults
  std::deque<comm::Envelope> held_;        // screened, and held until receive() may return them
  Clock::time_point last_check_;           // of the local processes
  bool admits_workers_ = false;
  bool winding_down_ = false;
  bool keeps_text_worker_ = false;  // while winding down
  bool has_rank_failed_ = false;    // while winding down
};

}  // namespace cohort::run
