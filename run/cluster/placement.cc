#include "run/cluster/placement.h"

#include <fmt/format.h>
#include <algorithm>
#include <numeric>

#include "base/errors.h"

namespace cohort::run {

Placement::Placement(int64_t ranks, int64_t workers, int64_t machines)
    : ranks_(ranks), processes_(ranks + workers), machines_(machines) {
  constexpr int64_t kMaxOnOneMachine = 128;
  const std::string sum = fmt::format("learner.ranks and rollout.workers add up to {}", processes_);
  if (machines > 1 && processes_ < machines) {
    throw BadInput(fmt::format(
        "{}, but the launcher started cohort {} times. Start it once on each machine, and give "
        "each a rank or a worker.",
        sum, machines));
  }
  if (processes_before(1) > kMaxOnOneMachine) {
    throw BadInput(fmt::format("{}, but a machine takes at most {}, and the run has {}.", sum,
                               kMaxOnOneMachine, machines));
  }
}

int64_t Placement::processes_before(int64_t machine) const {
  return (machine * (processes_ / machines_)) + std::min(machine, processes_ % machines_);
}

int64_t Placement::machine_of(int64_t process) const {
  int64_t machine = 0;
  while (processes_before(machine + 1) <= process) ++machine;
  return machine;
}

int64_t Placement::ranks_on(int64_t machine) const {
  return std::min(ranks_, processes_before(machine + 1)) -
         std::min(ranks_, processes_before(machine));
}

int64_t Placement::workers_on(int64_t machine) const {
  return processes_before(machine + 1) - processes_before(machine) - ranks_on(machine);
}

int64_t Placement::local_shard_size() const {
  int64_t size = 0;
  for (int64_t machine = 0; machine < machines_; ++machine)
    size = std::gcd(size, ranks_on(machine));
  return size == 1 && ranks_on(0) > 1 ? ranks_ : size;
}

}  // namespace cohort::run
