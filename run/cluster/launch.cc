#include "run/cluster/launch.h"

#include <unistd.h>

#include <fmt/format.h>
#include <algorithm>
#include <array>
#include <charconv>
#include <cstdlib>
#include <fstream>
#include <sstream>
#include <utility>

#include "base/environment.h"
#include "base/errors.h"
#include "base/network.h"

namespace cohort::run {
namespace {

constexpr int64_t kMaxMachines = 4096;

int64_t number_in(const char* name, int64_t low, int64_t high) {
  const std::string text = environment_variable(name);
  int64_t number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || *end != '\0' || number < low || number > high) {
    throw BadInput(
        fmt::format("The launcher's variable {} is \"{:.40}\", but it must be from {} to {}.", name,
                    text, low, high));
  }
  return number;
}

Launch read_place(const char* index, const char* count, std::initializer_list<const char*> ids) {
  Launch launch{.machines = number_in(count, 1, kMaxMachines)};
  launch.machine = number_in(index, 0, launch.machines - 1);
  for (const char* name : ids) launch.id += environment_variable(name) + " ";
  launch.first_host = own_host_name();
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

}  // namespace cohort::run
