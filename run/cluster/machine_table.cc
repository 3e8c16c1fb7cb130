#include "run/cluster/machine_table.h"

#include <algorithm>

namespace cohort::run {
namespace {

bool is_this_machine(const std::string& host) { return host == "localhost" || is_loopback(host); }

}  // namespace

MachineTable::MachineTable(const Config& config, const Launch& launch,
                           const std::optional<comm::CurveKey>& key, const std::string& folder)
    : config_(config), own_name_(launch.machines > 1 ? launch.first_host : own_host_name()) {
  comm::MachineInfo first{.folder = folder, .heartbeat_timeout_s = config.heartbeat_timeout_s};
  if (key) {
    // Not the machine's own name, which it may know as a loopback address.
    const bool is_local = launch.machines == 1 || is_this_machine(launch.first_host);
    tcp_.emplace(config.listen.value_or(HostPort{is_local ? kLoopback : kEveryInterface}), *key);
    first.listen_host = tcp_->place.host;
    first.key = key->secret();
  }
  machines_.assign(launch.machines, first);
}

comm::ListenOptions MachineTable::listening(const std::string& path) const {
  // The largest message that comes in is one group. The model is not known yet, so this allows for
  // the experts of the largest, and for those of a long prompt.
  constexpr int64_t kBytesPerToken = 1024;
  const int64_t prompt = config_.data.max_prompt_tokens.value_or(1 << 16);
  const int64_t tokens =
      std::max(config_.rollout.num_generations, config_.rollout.eval_generations) *
      config_.rollout.max_completion_length;
  return {path, tcp_, Seconds(config_.heartbeat_timeout_s),
          std::min((16 << 20) + (kBytesPerToken * (prompt + tokens)), comm::kMaxMessageBytes)};
}

std::optional<comm::TcpEndpoint> MachineTable::tcp(int64_t port) const {
  if (!tcp_) return {};
  const std::string& host = tcp_->place.host;
  return comm::TcpEndpoint({host == kEveryInterface ? own_name_ : host, port}, tcp_->key);
}

void MachineTable::add(int64_t machine, const comm::MachineJoined& arrived) {
  comm::MachineInfo& machine_info = machines_.at(machine);
  machine_info.folder = arrived.folder;
  machine_info.host = machine_info.listen_host = arrived.host;
  machine_info.first_host = arrived.first_host;
  if (!is_this_machine(arrived.first_host)) machines_.front().host = arrived.first_host;
}

comm::MachineInfo MachineTable::of(int64_t machine) const {
  comm::MachineInfo machine_info = machines_.at(std::max<int64_t>(0, machine));
  machine_info.machine = machine;
  return machine_info;
}

}  // namespace cohort::run
