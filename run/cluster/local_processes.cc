#include "run/cluster/local_processes.h"

#include <spdlog/spdlog.h>

#include "base/environment.h"
#include "base/files.h"
#include "base/python.h"
#include "comm/protocol/peer_names.h"

namespace cohort::run {
using namespace std::chrono_literals;
namespace {

/// What libraries read only from the environment. A user's own settings win.
std::map<std::string, std::string> computing_variables() {
  std::map<std::string, std::string> variables = {
      {"GLIBC_TUNABLES", "glibc.malloc.hugetlb=1:" + environment_variable("GLIBC_TUNABLES")}};
  if (!environment_variable("OMP_WAIT_POLICY").empty()) return variables;
  // An idle thread of either OpenMP runtime spins through the gap between two ops, and then sleeps.
  // Any longer, and it would take the core from the thread that it waits for, or from other work.
  for (const auto& [name, value] :
       {std::pair("GOMP_SPINCOUNT", "10000"), {"KMP_BLOCKTIME", "200us"}}) {
    if (environment_variable(name).empty()) variables[name] = value;
  }
  return variables;
}

}  // namespace

LocalProcesses::LocalProcesses(Seconds heartbeat_timeout,
                               const std::optional<comm::TcpEndpoint>& tcp)
    : heartbeat_timeout_(heartbeat_timeout), join_arguments_{"--join", socket_path()} {
  if (!tcp) return;
  replace_text(folder() / "key", tcp->key.secret(), kOwnerOnly);
  join_arguments_ = {"--join", tcp->place.text(), "--key", folder() / "key"};
}

void LocalProcesses::start(const comm::StartProcess& request) {
  kill(request.replaced);
  if (request.name == comm::kTextWorker) {
    const auto command = python_command("cohort.text_worker", {"ipc://" + socket_path().string()});
    auto variables = python_variables();
    variables[CleanupProcess::kVariable] = folder();
    children_.try_emplace(request.name, command, variables);
    return;
  }
  std::vector<std::string> command = {Child::own_program(),
                                      comm::is_rank(request.name) ? "rank" : "rollout"};
  command.insert(command.end(), join_arguments_.begin(), join_arguments_.end());
  command.insert(command.end(), {"--name", request.name});
  children_.try_emplace(request.name, command, computing_variables());
}

std::vector<comm::Lost> LocalProcesses::take_lost() {
  std::vector<comm::Lost> lost;
  for (auto& [name, child] : children_) {
    if (const auto ending = child.ending()) {
      lost.push_back({name, *ending});
    } else if (child.stopped_for() > heartbeat_timeout_) {
      lost.push_back({name, "is frozen by a stop signal"});
    }
  }
  for (const auto& [name, how] : lost) kill(name);
  return lost;
}

void LocalProcesses::await_text_worker() {
  // It gives users' environments 20 seconds to close.
  if (const auto child = children_.find(comm::kTextWorker); child != children_.end())
    std::ignore = child->second.ending(25s);
}

void LocalProcesses::await_exits() {
  await_text_worker();
  const auto deadline = Clock::now() + 5s;
  for (const auto& [name, child] : children_) {
    const auto ending = child.ending(in_milliseconds(deadline - Clock::now()));
    spdlog::info("{} {}", name, ending.value_or("did not stop, and is killed"));
  }
  children_.clear();
}

}  // namespace cohort::run
