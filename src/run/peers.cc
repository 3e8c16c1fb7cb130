#include "run/peers.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <spdlog/spdlog.h>

#include <ranges>
#include <set>

#include "run/devices.h"
#include "run/invitation.h"
#include "run/peer_names.h"

namespace cohort::run {
namespace {

using namespace std::chrono_literals;
using comm::Clock;

constexpr int64_t kMaxLossesInARow = 10;
constexpr auto kPatienceAfterRankFailure = 2min;

std::string sentence_of(const comm::Lost& lost) {
  return fmt::format("{} {}", lost.name,
                     lost.how.empty() ? "has gone, is frozen or is cut off" : lost.how);
}

std::string listed(const auto& names) { return fmt::format("{}", fmt::join(names, " and ")); }

}  // namespace

Peers::Peers(const Config& config, const Launch& launch, const std::optional<comm::Key>& key)
    : config_(config),
      launch_(launch),
      placement_(config.learner.ranks, config.rollout.workers, launch.machines),
      on_gpus_(uses_gpus(config.device)),
      signals_(/*needs_parent=*/!launch.id.empty()),
      machine_(comm::Seconds(config.heartbeat_timeout_s)),
      sites_(config, launch, key, machine_.folder()),
      switchboard_(sites_.listening(machine_.socket_path()), config.takes_workers()),
      door_(sites_.door(switchboard_.port())),
      store_(sites_.of(0)) {}

void Peers::meet_machines() {
  if (launch_.machines == 1 || !door_) return;
  const comm::Door door = *door_;
  std::map<std::string, int64_t> missing;
  for (int64_t machine = 1; machine < launch_.machines; ++machine) {
    missing[machine_name(machine)] = machine;
    switchboard_.expect(machine_name(machine));
  }
  const Invitation invitation(config_, launch_, door);
  for (const auto began = Clock::now(); !missing.empty();) {
    if (const auto number = signals_.received()) throw Interrupted(*number);
    if (Clock::now() - began > Invitation::patience(config_)) {
      throw std::invalid_argument(fmt::format(
          "{:.200} did not come. Each machine must reach {}, and have {} on shared storage under "
          "the same path.",
          listed(std::views::keys(missing)), door.place.text(), config_.output.value_or("")));
    }
    auto envelope = poll();
    if (envelope) envelope = sort_out(std::move(*envelope));
    if (!envelope) continue;
    const auto* arrived = std::get_if<comm::Arrived>(&envelope->message);
    if (arrived == nullptr) continue;
    sites_.add(missing.at(envelope->peer), *arrived);
    missing.erase(envelope->peer);
  }
}

void Peers::start() {
  const auto post_of = [&](int64_t process) {
    return Post{placement_.machine_of(process), placement_.place_of(process)};
  };
  start(kTextWorker, {});
  // The ranks would refuse too, but only after the model has been downloaded.
  if (on_gpus_) choose_gpu(config_, site_of(kTextWorker));
  for (int64_t rank = 0; rank < config_.learner.ranks; ++rank) {
    start(rank_name(rank), post_of(rank));
  }
  std::set<std::string> silent;
  for (const auto& [name, post] : posts_) silent.insert(name);
  for (; workers_started_ < config_.rollout.workers; ++workers_started_) {
    start(worker_name(workers_started_), post_of(config_.learner.ranks + workers_started_));
  }
  hear_from(silent);
}

void Peers::hear_from(std::set<std::string> names) {
  while (!names.empty()) {
    names.erase(receive([&] { return std::vector(names.begin(), names.end()); }).peer);
  }
}

void Peers::start(const std::string& name, const Post& post, const std::string& replaced) {
  posts_[name] = post;
  switchboard_.expect(name);
  if (post.machine == 0) {
    machine_.start({name, replaced});
  } else {
    send({machine_name(post.machine), comm::Start{name, replaced}});
  }
}

comm::Site Peers::site_of(const std::string& name) const {
  const auto post = posts_.find(name);
  const int64_t machine = post == posts_.end() ? -1 : post->second.machine;
  comm::Site site = sites_.of(machine);
  site.store = store_.address();
  if (machine < 0) return site;
  site.ranks = placement_.ranks_on(machine);
  site.workers = placement_.workers_on(machine);
  site.place = post->second.place;
  site.on_gpus = on_gpus_;
  const bool take_turns = config_.rollout.max_staleness == 0;
  site.busy = !take_turns ? site.ranks + site.workers : is_rank(name) ? site.ranks : site.workers;
  return site;
}

std::optional<comm::Envelope> Peers::poll() {
  if (Clock::now() - last_check_ > 50ms) {
    last_check_ = Clock::now();
    for (const comm::Lost& lost : machine_.take_lost()) unsorted_.push_back({lost.name, lost});
  }
  if (auto envelope = switchboard_.receive(unsorted_.empty() ? 50ms : 0ms)) {
    auto* lost = std::get_if<comm::Lost>(&envelope->message);
    if (lost != nullptr && is_machine(envelope->peer)) envelope->peer = lost->name;
    if (lost != nullptr) lost->name = envelope->peer;  // others speak only for themselves
    unsorted_.push_back(std::move(*envelope));
  }
  if (unsorted_.empty()) return {};
  comm::Envelope next = std::move(unsorted_.front());
  unsorted_.pop_front();
  return next;
}

comm::Envelope Peers::receive(const Awaited& awaited) {
  for (comm::Waited silence;;) {
    if (const auto number = signals_.received(); number && !winding_down_)
      throw Interrupted(*number);
    if (admits_workers_ && !from_workers_.empty()) {
      comm::Envelope next = std::move(from_workers_.front());
      from_workers_.pop_front();
      return next;
    }
    if (auto envelope = poll()) {
      silence = {};
      if (auto sorted = sort_out(std::move(*envelope))) return std::move(*sorted);
    } else if (silence().count() > config_.timeout_s) {
      on_silence(awaited());
    } else if (has_rank_failed_ && silence() > kPatienceAfterRankFailure) {
      throw PeerFailure("A rank is still waiting for the one that failed.", false);
    }
  }
}

std::optional<comm::Envelope> Peers::sort_out(comm::Envelope envelope) {
  const std::string& peer = envelope.peer;
  const comm::Message& message = envelope.message;
  if (winding_down_ && !holds_rank(peer)) return {};
  if (const auto* signalled = std::get_if<comm::Signalled>(&message);
      signalled != nullptr && is_machine(peer)) {
    if (winding_down_) return {};
    throw Interrupted(static_cast<int>(signalled->number));
  }
  if (const auto* lost = std::get_if<comm::Lost>(&message)) {
    if (is_worker(peer)) {
      dismiss(peer, lost->how);
    } else if (lost->how.empty() && !is_machine(peer)) {
      blame(peer, sentence_of(*lost) + ".", !holds_rank(peer));
    } else {
      throw PeerFailure(sentence_of(*lost) + ".", !holds_rank(peer));
    }
  } else if (const auto* failure = std::get_if<comm::Failure>(&message)) {
    if (is_joiner(peer)) {
      dismiss(peer, fmt::format("was sent away ({:.500})", failure->text));
    } else if (winding_down_ && !failure->cannot_save && !failure->unsound_version) {
      has_rank_failed_ = true;
      return envelope;
    } else {
      on_failure(peer, *failure);
    }
  } else if (!std::holds_alternative<comm::Working>(message)) {
    if (!is_worker(peer)) return envelope;
    if (posts_.contains(peer) && std::holds_alternative<comm::Sampled>(message))
      posts_[peer].losses = 0;
    from_workers_.push_back(std::move(envelope));
  }
  return {};
}

void Peers::dismiss(const std::string& worker, const std::string& how) {
  const auto post = posts_.extract(worker);
  if (!post && !is_joiner(worker)) return;  // its process and its connection both tell of its end
  std::string news = sentence_of({worker, how});
  if (!post) send({worker, comm::Farewell{kFailed, news + "."}});
  switchboard_.forget(worker);
  const auto is_its = [&](const comm::Envelope& envelope) { return envelope.peer == worker; };
  std::erase_if(unsorted_, is_its);
  std::erase_if(from_workers_, is_its);
  if (post) {
    Post next = post.mapped();
    ++next.losses;
    if (next.losses >= kMaxLossesInARow) {
      throw PeerFailure(fmt::format("{}. That makes {} workers in a row that were lost before they "
                                    "finished a group.",
                                    news, next.losses),
                        true);
    }
    const std::string name = worker_name(workers_started_++);
    start(name, next, worker);
    news += fmt::format(". {} takes its place", name);
  }
  from_workers_.push_back({worker, comm::Lost{worker, news + "."}});
}

void Peers::on_silence(const std::vector<std::string>& awaited) {
  const std::string how = fmt::format("gave no answer for {} seconds", config_.timeout_s);
  if (awaited.empty() || !std::ranges::all_of(awaited, is_worker)) {
    throw PeerFailure(fmt::format("{:.200} {}. If it is only slow, raise timeout_s.",
                                  awaited.empty() ? "A new worker" : listed(awaited), how),
                      std::ranges::none_of(awaited, is_rank));
  }
  for (const std::string& worker : awaited) dismiss(worker, how + ", which is timeout_s");
}

void Peers::on_failure(const std::string& peer, const comm::Failure& failure) {
  if (failure.unsound_version) {
    PeerFailure error(failure.text, false);
    error.unsound_version = failure.unsound_version;
    throw std::move(error);
  }
  if (is_rank(peer)) unsorted_.push_front({peer, failure});  // the last save must know of it
  if (failure.bad_input || peer == kTextWorker)
    throw PeerFailure(failure.text, !failure.cannot_save, failure.bad_input ? kBadInput : kFailed);
  blame(peer, fmt::format("{} failed: {}", peer, failure.text), !failure.cannot_save);
}

void Peers::blame(std::string suspect, std::string text, bool ranks_can_save) {
  // A rank's end reaches the others as a broken connection, which names nobody or the wrong one.
  std::deque<comm::Envelope> others;
  for (const auto deadline = Clock::now() + 2s; Clock::now() < deadline;) {
    auto envelope = poll();
    if (!envelope) continue;
    const auto* lost = std::get_if<comm::Lost>(&envelope->message);
    if (lost == nullptr ||
        !(holds_rank(lost->name) || is_machine(lost->name) || lost->name == suspect)) {
      others.push_back(std::move(*envelope));
    } else if (holds_rank(lost->name) || !holds_rank(suspect)) {
      suspect = lost->name;
      text = sentence_of(*lost) + ".";
      ranks_can_save = !holds_rank(suspect);
      if (!lost->how.empty() || is_machine(suspect)) break;
    }
  }
  unsorted_.insert(unsorted_.begin(), others.begin(), others.end());
  throw PeerFailure(text, ranks_can_save);
}

bool Peers::holds_rank(const std::string& name) const {
  if (!is_machine(name)) return is_rank(name);
  return placement_.ranks_on(index_in(name)) > 0;
}

void Peers::wind_down() {
  winding_down_ = true;
  from_workers_.clear();
  machine_.kill(kTextWorker);
}

void Peers::stop() {
  for (const auto& [name, post] : posts_) {
    if (is_worker(name)) machine_.kill(name);  // it holds nothing of worth, and may be frozen
    send({name, comm::Stop{}});
  }
  machine_.await_exits();
}

void Peers::say_farewell(const comm::Farewell& farewell) {
  for (const std::string& name : switchboard_.names()) {
    if (is_machine(name) || is_joiner(name)) send({name, farewell});
  }
}

}  // namespace cohort::run
