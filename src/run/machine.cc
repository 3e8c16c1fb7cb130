#include "run/machine.h"

#include <spdlog/spdlog.h>

#include "run/files.h"
#include "run/launch.h"
#include "run/peer_names.h"
#include "run/python.h"

namespace cohort::run {
using namespace std::chrono_literals;

Machine::Machine(comm::Seconds heartbeat_timeout, const std::optional<comm::Door>& door)
    : heartbeat_timeout_(heartbeat_timeout), joining_{"--join", socket_path()} {
  if (!door) return;
  replace_text(folder() / "key", door->key.secret(), kOwnerOnly);
  joining_ = {"--join", door->place.text(), "--key", folder() / "key"};
}

void Machine::start(const comm::Start& request) {
  kill(request.replaced);
  if (request.name == kTextWorker) {
    const auto command = python_command("cohort.text_worker", {"ipc://" + socket_path().string()});
    auto variables = python_variables();
    variables[Janitor::kVariable] = folder();
    children_.try_emplace(request.name, command, variables);
    return;
  }
  std::vector<std::string> command = {Child::own_program(),
                                      is_rank(request.name) ? "rank" : "rollout"};
  command.insert(command.end(), joining_.begin(), joining_.end());
  command.insert(command.end(), {"--name", request.name});
  // The heap asks for huge pages, which no call can make it do. A user's own setting comes later.
  const std::string tunables = "glibc.malloc.hugetlb=1:" + environment_variable("GLIBC_TUNABLES");
  children_.try_emplace(request.name, command,
                        std::map<std::string, std::string>{{"GLIBC_TUNABLES", tunables}});
}

std::vector<comm::Lost> Machine::take_lost() {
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

void Machine::await_exits() {
  const auto deadline = comm::Clock::now() + 5s;
  for (const auto& [name, child] : children_) {
    const auto ending = child.ending(comm::in_milliseconds(deadline - comm::Clock::now()));
    spdlog::info("{} {}", name, ending.value_or("did not stop, and is killed"));
  }
  children_.clear();
}

}  // namespace cohort::run
