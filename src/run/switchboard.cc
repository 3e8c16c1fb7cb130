#include "run/switchboard.h"

#include <spdlog/spdlog.h>

#include <fmt/format.h>

#include "run/peer_names.h"

namespace cohort::run {
namespace {

using namespace std::chrono_literals;

constexpr size_t kMaxPeers = 16384;

}  // namespace

Switchboard::Switchboard(const comm::Listening& listening, bool takes_joiners)
    : router_(listening), takes_joiners_(takes_joiners) {}

std::vector<std::string> Switchboard::names() const {
  std::vector<std::string> all(connections_.size());
  std::ranges::transform(connections_, all.begin(), [](const auto& entry) { return entry.first; });
  return all;
}

void Switchboard::forget(const std::string& name) {
  expected_.erase(name);
  std::erase(lost_, name);
  if (const auto entry = connections_.extract(name)) names_.erase(entry.mapped());
}

void Switchboard::send(comm::Envelope envelope) {
  const auto found = connections_.find(envelope.peer);
  if (found == connections_.end()) return;
  envelope.peer = found->second;
  router_.send(envelope);  // the next probe reports a failure
}

void Switchboard::probe_all() {
  last_probe_ = comm::Clock::now();
  for (const std::string& name : names()) {
    if (router_.probe(connections_.at(name))) continue;
    forget(name);
    lost_.push_back(name);
  }
}

std::optional<comm::Envelope> Switchboard::receive(comm::Seconds timeout) {
  if (comm::Clock::now() - last_probe_ > 250ms) probe_all();
  if (!lost_.empty()) {
    const std::string name = std::move(lost_.front());
    lost_.pop_front();
    return comm::Envelope{name, comm::Lost{name}};
  }
  auto envelope = router_.receive(timeout);
  if (!envelope) return {};
  const auto known = names_.find(envelope->peer);
  if (known == names_.end()) return greet(*envelope);
  envelope->peer = known->second;
  if (std::holds_alternative<comm::Hello>(envelope->message)) {
    envelope->message = comm::Failure{.text = "It greeted twice."};
  }
  return envelope;
}

std::optional<comm::Envelope> Switchboard::greet(const comm::Envelope& stranger) {
  const auto refuse = [&](const std::string& reason) {
    spdlog::warn("refused a peer: {}", reason);
    router_.send({stranger.peer, comm::Failure{.bad_input = true, .text = reason}});
    return std::nullopt;
  };
  const auto* hello = std::get_if<comm::Hello>(&stranger.message);
  if (hello == nullptr || hello->protocol != comm::kProtocol) {
    return refuse(fmt::format(
        "The run expects a greeting in protocol {}. Use the same release of cohort everywhere.",
        comm::kProtocol));
  }
  std::string name = hello->name;
  if (!name.empty()) {
    if (expected_.erase(name) == 0) return refuse("The run expects no peer of that name.");
  } else if (!takes_joiners_) {
    return refuse("The run takes no workers. Start it with rollout.workers or listen.");
  } else if (connections_.size() >= kMaxPeers) {
    return refuse(fmt::format("The run has {} processes, which is the limit.", kMaxPeers));
  } else {
    name = joiner_name(joiners_++);
  }
  connections_[name] = stranger.peer;
  names_[stranger.peer] = name;
  return comm::Envelope{name, *hello};
}

}  // namespace cohort::run
