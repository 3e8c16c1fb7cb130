#include "run/cluster/peers.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <algorithm>
#include <ranges>

#include "base/errors.h"
#include "comm/protocol/peer_names.h"
#include "run/cluster/devices.h"
#include "run/cluster/rendezvous_file.h"

namespace cohort::run {

using namespace std::chrono_literals;

Peers::Peers(const RunPlan& plan, const Launch& launch, const std::optional<comm::CurveKey>& key)
    : plan_(plan),
      launch_(launch),
      placement_(plan.learner.ranks, plan.rollout.workers, launch.machines),
      faults_(placement_),
      on_gpus_(uses_gpus(plan.device)),
      signals_(/*needs_parent=*/!launch.id.empty() || plan.caller.exists),
      processes_(Seconds(plan.heartbeat_timeout_s)),
      machines_(plan_, launch, key, processes_.folder()),
      router_(machines_.listening(processes_.socket_path()), plan.takes_workers()),
      tcp_(machines_.tcp(router_.port())),
      store_(machines_.of(0)) {}

void Peers::meet_machines() {
  if (launch_.machines == 1 || !tcp_) return;
  const comm::TcpEndpoint tcp = *tcp_;
  std::set<std::string> missing;
  for (int64_t machine = 1; machine < launch_.machines; ++machine) {
    missing.insert(comm::machine_name(machine));
    router_.expect(comm::machine_name(machine));
  }
  const RendezvousFile rendezvous(plan_, launch_, tcp);
  for (const auto began = Clock::now(); !missing.empty();) {
    check_signals();
    if (Clock::now() - began > RendezvousFile::timeout(plan_)) {
      throw BadInput(fmt::format(
          "{:.200} did not come. Each machine must reach {}, and have {} on shared storage under "
          "the same path.",
          fmt::format("{}", fmt::join(missing, " and ")), tcp.place.text(),
          plan_.output.value_or("")));
    }
    auto envelope = poll();
    if (envelope) envelope = screen(std::move(*envelope));
    if (!envelope) continue;
    const auto* joined = std::get_if<comm::MachineJoined>(&envelope->message);
    if (joined != nullptr && missing.erase(envelope->peer) > 0)
      machines_.add(comm::index_in(envelope->peer), *joined);
  }
}

void Peers::start() {
  start({comm::kTextWorker});
  // The ranks would refuse too, but only after the model has been downloaded.
  if (on_gpus_) choose_gpu(plan_, machine_info_of(comm::kTextWorker));
  std::set<std::string> awaited;
  for (const std::string& name : std::views::keys(faults_.slots())) {
    if (name != comm::kTextWorker) start({name});
    if (!comm::is_worker(name)) awaited.insert(name);
  }
  hear_from(awaited);
}

void Peers::start(const comm::StartProcess& request) {
  router_.expect(request.name);
  if (const int64_t machine = faults_.slots().at(request.name).machine; machine == 0) {
    processes_.start(request);
  } else {
    send({comm::machine_name(machine), request});
  }
}

comm::MachineInfo Peers::machine_info_of(const std::string& name) const {
  const auto slot = faults_.slots().find(name);
  const int64_t machine = slot == faults_.slots().end() ? -1 : slot->second.machine;
  comm::MachineInfo info = machines_.of(machine);
  info.store = store_.address();
  if (machine < 0) return info;
  info.ranks = placement_.ranks_on(machine);
  info.workers = placement_.workers_on(machine);
  info.local_index = slot->second.local_index;
  info.on_gpus = on_gpus_;
  if (plan_.rollout.max_staleness == 0) {  // the ranks and the workers take turns
    info.busy_processes = comm::is_rank(name) ? info.ranks : info.workers;
  } else {
    info.busy_processes = info.ranks + info.workers;
  }
  return info;
}

void Peers::hear_from(std::set<std::string> names) {
  while (!names.empty()) {
    names.erase(receive([&] { return std::vector(names.begin(), names.end()); }).peer);
  }
}

comm::Message Peers::ask_text_worker(comm::Message request) {
  send({comm::kTextWorker, std::move(request)});
  return hear_from_text_worker();
}

void Peers::restart_text_worker() {
  forget(comm::kTextWorker);
  start({.name = comm::kTextWorker, .replaced = comm::kTextWorker});
  hear_from_text_worker();
}

comm::Message Peers::hear_from_text_worker() {
  for (WaitTimer silence;;) {
    auto envelope = listen(silence, [] { return std::vector<std::string>{comm::kTextWorker}; });
    if (envelope && envelope->peer == comm::kTextWorker) return std::move(envelope->message);
    if (envelope) held_.push_back(std::move(*envelope));
  }
}

void Peers::write_masters(int64_t shards, const std::string& folder) {
  std::vector<std::string> ranks;
  for (int64_t shard = 0; shard < shards; ++shard)
    send({ranks.emplace_back(comm::rank_name(shard)), comm::WriteMasters{folder}});
  for (WaitTimer silence; !ranks.empty();) {
    auto envelope = listen(silence, [&] { return ranks; });
    if (!envelope) continue;
    if (const auto* written = std::get_if<comm::MastersWritten>(&envelope->message)) {
      if (written->error) throw std::runtime_error(*written->error);
      std::erase(ranks, envelope->peer);
    } else {
      held_.push_back(std::move(*envelope));
    }
  }
}

comm::Envelope Peers::receive(const Awaited& awaited, const std::function<void()>& meanwhile) {
  for (WaitTimer silence;;) {
    if (!winding_down_) meanwhile();
    if (admits_workers_ && !held_.empty()) {
      comm::Envelope next = std::move(held_.front());
      held_.pop_front();
      return next;
    }
    if (auto envelope = listen(silence, awaited)) return std::move(*envelope);
  }
}

/// Waits a moment for a message that screen() returns, and acts on a signal or a long silence.
std::optional<comm::Envelope> Peers::listen(WaitTimer& silence, const Awaited& awaited) {
  constexpr auto kTimeoutAfterRankFailure = 2min;
  if (!winding_down_) check_signals();
  if (auto envelope = poll()) {
    silence = {};
    return winding_down_ ? screen_for_last_save(std::move(*envelope))
                         : screen(std::move(*envelope));
  }
  if (silence().count() > plan_.timeout_s) on_silence(awaited());
  if (has_rank_failed_ && silence() > kTimeoutAfterRankFailure)
    throw PeerFailure("A rank is still waiting for the one that failed.", /*can_save=*/false);
  return {};
}

/// Waits a moment for a message. A process's end comes as a Lost under that process's own name.
std::optional<comm::Envelope> Peers::poll() {
  if (Clock::now() - last_check_ > 50ms) {
    last_check_ = Clock::now();
    for (const comm::Lost& lost : processes_.take_lost()) unscreened_.push_back({lost.name, lost});
  }
  if (auto envelope = router_.receive(unscreened_.empty() ? 50ms : 0ms)) {
    if (auto* lost = std::get_if<comm::Lost>(&envelope->message)) {
      // A supervisor reports its children. Any other peer can report only itself.
      if (comm::is_machine(envelope->peer)) envelope->peer = lost->name;
      lost->name = envelope->peer;
    }
    unscreened_.push_back(std::move(*envelope));
  }
  if (unscreened_.empty()) return {};
  comm::Envelope next = std::move(unscreened_.front());
  unscreened_.pop_front();
  return next;
}

/// Acts on signals and faults, and queues the workers' messages. Returns any other message.
std::optional<comm::Envelope> Peers::screen(comm::Envelope envelope) {
  const std::string& peer = envelope.peer;
  const comm::Message& message = envelope.message;
  if (const auto* signal = std::get_if<comm::SignalReceived>(&message);
      signal != nullptr && comm::is_machine(peer)) {
    throw Interrupted(static_cast<int>(signal->number));
  }
  if (const auto* lost = std::get_if<comm::Lost>(&message)) {
    if (!comm::is_worker(peer)) fail(FaultPolicy::blame(*lost), envelope);
    dismiss(*lost);
  } else if (const auto* failure = std::get_if<comm::Failure>(&message)) {
    if (!comm::is_joiner(peer)) fail(FaultPolicy::blame(peer, *failure), envelope);
    dismiss({peer, fmt::format("was sent away ({:.500})", failure->text)});
  } else if (!std::holds_alternative<comm::StillWorking>(message)) {
    if (!comm::is_worker(peer)) return envelope;
    if (std::holds_alternative<comm::Sampled>(message) ||
        std::holds_alternative<comm::TurnSampled>(message))
      faults_.note_group_from(peer);
    held_.push_back(std::move(envelope));
  }
  return {};
}

std::optional<comm::Envelope> Peers::screen_for_last_save(comm::Envelope envelope) {
  const auto* failure = std::get_if<comm::Failure>(&envelope.message);
  const bool is_lost = std::holds_alternative<comm::Lost>(envelope.message);
  if (envelope.peer == comm::kTextWorker && keeps_text_worker_) {
    if (is_lost || failure != nullptr) return {{envelope.peer, comm::Lost{}}};
    if (std::holds_alternative<comm::LossComputed>(envelope.message)) return envelope;
  }
  if (!comm::is_rank(envelope.peer)) {
    for (const std::string& rank : faults_.ranks_in(envelope.peer)) {
      if (is_lost) unscreened_.push_front({rank, comm::Lost{rank}});
    }
    return {};
  }
  has_rank_failed_ |= is_lost || failure != nullptr;
  if (failure != nullptr && failure->non_finite_version)
    throw FaultPolicy::blame(envelope.peer, *failure).failure;
  if (failure != nullptr && failure->cannot_save) return {{envelope.peer, comm::Lost{}}};
  return envelope;
}

void Peers::forget(const std::string& name) {
  router_.forget(name);
  const auto is_from_it = [&](const comm::Envelope& envelope) { return envelope.peer == name; };
  std::erase_if(unscreened_, is_from_it);
  std::erase_if(held_, is_from_it);
}

void Peers::dismiss(const comm::Lost& worker) {
  const auto dismissal = faults_.dismiss(worker);
  if (!dismissal) return;
  const std::string& name = worker.name;
  if (comm::is_joiner(name)) send({name, comm::RunEnded{kFailed, dismissal->message}});
  forget(name);
  if (dismissal->replacement) start({*dismissal->replacement, name});
  held_.push_back({name, comm::Lost{name, dismissal->message}});
}

void Peers::on_silence(const std::vector<std::string>& awaited) {
  if (awaited.empty() || !std::ranges::all_of(awaited, comm::is_worker))
    throw timeout_failure(awaited, plan_.timeout_s);
  for (const std::string& worker : awaited) {
    dismiss({worker,
             fmt::format("gave no answer for {} seconds, which is timeout_s", plan_.timeout_s)});
  }
}

/// Waits a moment for reports that could correct the blame, and then throws. The reports stay,
/// since the last save must know of them.
void Peers::fail(FaultPolicy::Blame blame, const comm::Envelope& report) {
  std::deque<comm::Envelope> reports = {report};
  for (const auto began = Clock::now();
       !blame.is_certain && Clock::now() - began < kWaitForCause;) {
    auto envelope = poll();
    if (!envelope) continue;
    if (const auto* lost = std::get_if<comm::Lost>(&envelope->message))
      faults_.revise(blame, *lost);
    reports.push_back(std::move(*envelope));
  }
  unscreened_.insert(unscreened_.begin(), reports.begin(), reports.end());
  throw std::move(blame.failure);
}

void Peers::check_signals() const {
  if (const auto number = signals_.received()) throw Interrupted(*number);
}

void Peers::wind_down(bool keeps_text_worker) {
  winding_down_ = true;
  keeps_text_worker_ = keeps_text_worker;
  std::erase_if(held_, [](const comm::Envelope& held) { return comm::is_worker(held.peer); });
  if (!keeps_text_worker) end_text_worker();
}

void Peers::await_text_worker() {
  if (std::exchange(keeps_text_worker_, false)) end_text_worker();
  processes_.await_text_worker();
}

void Peers::end_text_worker() {
  if (plan_.episodes.environment) {
    send({comm::kTextWorker, comm::Stop{}});
  } else {
    processes_.kill(comm::kTextWorker);
  }
}

void Peers::stop() {
  for (const std::string& name : std::views::keys(faults_.slots())) {
    if (comm::is_worker(name)) processes_.kill(name);  // it holds no state, and may be frozen
    send({name, comm::Stop{}});
  }
  processes_.await_exits();
}

void Peers::announce_end(const comm::RunEnded& run_ended) {
  for (const std::string& name : router_.names()) {
    if (comm::is_machine(name) || comm::is_joiner(name)) send({name, run_ended});
  }
}

}  // namespace cohort::run
