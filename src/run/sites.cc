#include "run/sites.h"

#include <algorithm>

namespace cohort::run {
namespace {

bool is_this_machine(const std::string& host) {
  return host == "localhost" || comm::is_loopback(host);
}

}  // namespace

Sites::Sites(const Config& config, const Launch& launch, const std::optional<comm::Key>& key,
             const std::string& folder)
    : config_(config), own_name_(launch.machines > 1 ? launch.first_host : comm::own_host_name()) {
  comm::Site first{.folder = folder, .heartbeat_timeout_s = config.heartbeat_timeout_s};
  if (key) {
    // Not the machine's own name, which it may know as a loopback address.
    const bool is_local = launch.machines == 1 || is_this_machine(launch.first_host);
    door_.emplace(
        config.listen.value_or(comm::HostPort{is_local ? comm::kLoopback : comm::kEveryInterface}),
        *key);
    first.listen_host = door_->place.host;
    first.key = key->secret();
  }
  sites_.assign(launch.machines, first);
}

comm::Listening Sites::listening(const std::string& path) const {
  constexpr int64_t kBytesPerToken = 32;  // the largest message that comes in is one group
  const int64_t tokens =
      std::max(config_.rollout.num_generations, config_.rollout.eval_generations) *
      config_.rollout.max_completion_length;
  return {path, door_, comm::Seconds(config_.heartbeat_timeout_s),
          std::min((16 << 20) + (kBytesPerToken * tokens), comm::kMaxMessageBytes)};
}

std::optional<comm::Door> Sites::door(int64_t port) const {
  if (!door_) return {};
  const std::string& host = door_->place.host;
  return comm::Door({host == comm::kEveryInterface ? own_name_ : host, port}, door_->key);
}

void Sites::add(int64_t machine, const comm::Arrived& arrived) {
  comm::Site& site = sites_.at(machine);
  site.folder = arrived.folder;
  site.host = site.listen_host = arrived.host;
  site.first_host = arrived.first_host;
  if (!is_this_machine(arrived.first_host)) sites_.front().host = arrived.first_host;
}

comm::Site Sites::of(int64_t machine) const {
  comm::Site site = sites_.at(std::max<int64_t>(0, machine));
  site.machine = machine;
  return site;
}

}  // namespace cohort::run
