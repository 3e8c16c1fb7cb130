#pragma once

#include <cstdint>
#include <string>

namespace cohort::run {

/// This machine's place in a job that torchrun or srun started. Alone it is machine 0 of 1.
struct Launch {
  int64_t machine = 0;
  int64_t machines = 1;
  std::string first_host;  // the first machine's name; only that machine need know it
  std::string id;          // the same on all machines; empty without a launcher

  /// It stays the same when the launcher starts the job again, as after a preemption.
  [[nodiscard]] std::string job() const;
  [[nodiscard]] bool is_restart() const;
};

/// Throws std::invalid_argument for variables that make no sense.
Launch read_launch();

/// Empty if it is not set.
std::string environment_variable(const char* name);

/// Lays the ranks and then the workers over the machines, as evenly as can be. The first machines
/// take what is left over.
class Placement {
 public:
  /// Throws std::invalid_argument if a machine would be empty or overfull.
  Placement(int64_t ranks, int64_t workers, int64_t machines);

  /// Processes are numbered over the whole run: the ranks, then the workers.
  [[nodiscard]] int64_t machine_of(int64_t process) const;
  [[nodiscard]] int64_t place_of(int64_t process) const {  // on its machine
    return process - processes_before(machine_of(process));
  }
  [[nodiscard]] int64_t ranks_on(int64_t machine) const;
  [[nodiscard]] int64_t workers_on(int64_t machine) const;

  /// The most ranks that a shard group can have while each group stays on one machine. If that
  /// would leave a machine of several ranks unsharded, it is all ranks.
  [[nodiscard]] int64_t local_shard_size() const;

 private:
  [[nodiscard]] int64_t processes_before(int64_t machine) const;

  int64_t ranks_;
  int64_t processes_;
  int64_t machines_;
};

}  // namespace cohort::run
