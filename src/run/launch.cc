#include "run/launch.h"

#include <unistd.h>

#include <fmt/format.h>
#include <algorithm>
#include <array>
#include <charconv>
#include <cstdlib>
#include <fstream>
#include <numeric>
#include <sstream>
#include <stdexcept>
#include <utility>

#include "comm/network.h"

namespace cohort::run {
namespace {

constexpr int64_t kMaxMachines = 4096;
constexpr int64_t kMaxOnOneMachine = 128;

int64_t number_in(const char* name, int64_t low, int64_t high) {
  const std::string text = environment_variable(name);
  int64_t number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || *end != '\0' || number < low || number > high) {
    throw std::invalid_argument(
        fmt::format("The launcher's variable {} is \"{:.40}\", but it must be from {} to {}.", name,
                    text, low, high));
  }
  return number;
}

Launch read_place(const char* index, const char* count, std::initializer_list<const char*> ids) {
  Launch launch{.machines = number_in(count, 1, kMaxMachines)};
  launch.machine = number_in(index, 0, launch.machines - 1);
  for (const char* name : ids) launch.id += environment_variable(name) + " ";
  launch.first_host = comm::own_host_name();
  return launch;
}

/// The shell of `srun --pty` has a task's variables, but launches nothing. The tasks of an srun in
/// that shell inherit its SLURM_PTY_PORT, but neither they nor their ancestors have its terminal.
bool is_in_slurm_shell() {
  if (environment_variable("SLURM_PTY_PORT").empty()) return false;
  int64_t terminal = 0;
  for (int64_t process = getpid(); process > 1 && terminal == 0;) {
    std::string line;
    std::getline(std::ifstream(fmt::format("/proc/{}/stat", std::exchange(process, 0))), line);
    std::string skipped;  // the state, the group and the session
    std::istringstream(line.substr(line.rfind(')') + 1)) >> skipped >> process >> skipped >>
        skipped >> terminal;
  }
  return terminal != 0;
}

}  // namespace

std::string environment_variable(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): nothing sets any
  return value != nullptr ? value : "";
}

std::string Launch::job() const {
  const std::string slurm_job = environment_variable("SLURM_JOB_ID");
  return slurm_job.empty() ? id : slurm_job;
}

bool Launch::is_restart() const {
  return !id.empty() &&
         std::ranges::any_of(std::array{"SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT"},
                             [](const char* name) {
                               const std::string count = environment_variable(name);
                               return !count.empty() && count != "0";
                             });
}

Launch read_launch() {
  // torchrun first, as srun may have started it.
  if (!environment_variable("TORCHELASTIC_RUN_ID").empty()) {
    Launch launch = read_place("RANK", "WORLD_SIZE", {"TORCHELASTIC_RUN_ID", "MASTER_PORT"});
    launch.first_host = environment_variable("MASTER_ADDR");
    return launch;
  }
  // Unlike SLURM_NTASKS, this is not set in a batch script that calls cohort without srun.
  if (!environment_variable("SLURM_STEP_NUM_TASKS").empty() && !is_in_slurm_shell()) {
    return read_place("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", {"SLURM_JOB_ID", "SLURM_STEP_ID"});
  }
  return {};
}

Placement::Placement(int64_t ranks, int64_t workers, int64_t machines)
    : ranks_(ranks), processes_(ranks + workers), machines_(machines) {
  const std::string sum = fmt::format("learner.ranks and rollout.workers add up to {}", processes_);
  if (machines > 1 && processes_ < machines) {
    throw std::invalid_argument(fmt::format(
        "{}, but the launcher started cohort {} times. Start it once on each machine, and give "
        "each a rank or a worker.",
        sum, machines));
  }
  if (processes_before(1) > kMaxOnOneMachine) {
    throw std::invalid_argument(
        fmt::format("{}, but a machine takes at most {}, and the run has {}.", sum,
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
