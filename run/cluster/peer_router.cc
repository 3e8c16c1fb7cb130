#include "run/cluster/peer_router.h"

#include <spdlog/spdlog.h>

#include <fmt/format.h>

#include "comm/protocol/peer_names.h"

namespace cohort::run {
namespace {

using namespace std::chrono_literals;

constexpr size_t kMaxPeers = 16384;

}  // namespace

PeerRouter::PeerRouter(const comm::ListenOptions& listening, bool takes_joiners)
    : router_(listening), takes_joiners_(takes_joiners) {}

std::vector<std::string> PeerRouter::names() const {
  std::vector<std::string> all(connections_.size());
  std::ranges::transform(connections_, all.begin(), [](const auto& entry) { return entry.first; });
  return all;
}

void PeerRouter::forget(const std::string& name) {
  expected_.erase(name);
  std::erase(lost_, name);
  if (const auto entry = connections_.extract(name)) names_.erase(entry.mapped());
}

void PeerRouter::send(comm::Envelope envelope) {
  const auto found = connections_.find(envelope.peer);
  if (found == connections_.end()) return;
  envelope.peer = found->second;
  router_.send(envelope);  // the next probe reports a failure
}

void PeerRouter::probe_all() {
  last_probe_ = Clock::now();
  for (const std::string& name : names()) {
    if (router_.probe(connections_.at(name))) continue;
    forget(name);
    lost_.push_back(name);
  }
}

std::optional<comm::Envelope> PeerRouter::receive(Seconds timeout) {
  if (Clock::now() - last_probe_ > 250ms) probe_all();
  if (!lost_.empty()) {
    const std::string name = std::move(lost_.front());
    lost_.pop_front();
    return comm::Envelope{name, comm::Lost{name}};
  }
  auto envelope = router_.receive(timeout);
  if (!envelope) return {};
  const auto known = names_.find(envelope->peer);
  if (known == names_.end()) return admit(*envelope);
  envelope->peer = known->second;
  if (std::holds_alternative<comm::Hello>(envelope->message)) {
    envelope->message = comm::Failure{.text = "It sent a second Hello message."};
  }
  return envelope;
}

std::optional<comm::Envelope> PeerRouter::admit(const comm::Envelope& first_message) {
  const auto refuse = [&](const std::string& reason) {
    spdlog::warn("refused a peer: {}", reason);
    router_.send({first_message.peer, comm::Failure{.bad_input = true, .text = reason}});
    return std::nullopt;
  };
  const auto* hello = std::get_if<comm::Hello>(&first_message.message);
  if (hello == nullptr || hello->protocol != comm::kProtocol) {
    return refuse(fmt::format(
        "The run expects a Hello in protocol {}. Use the same release of cohort everywhere.",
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
    name = comm::joiner_name(joiners_++);
  }
  connections_[name] = first_message.peer;
  names_[first_message.peer] = name;
  return comm::Envelope{name, *hello};
}

}  // namespace cohort::run
