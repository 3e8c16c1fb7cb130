#pragma once

#include <cstdint>

namespace cohort::run {

/// Assigns the learner's ranks and then the rollout workers to machines, in order and as evenly as
/// possible. The first machines take the remainder.
class Placement {
 public:
  /// Throws BadInput if a machine would be empty or overfull.
  Placement(int64_t ranks, int64_t workers, int64_t machines);

  [[nodiscard]] int64_t ranks() const { return ranks_; }
  [[nodiscard]] int64_t workers() const { return processes_ - ranks_; }

  /// Processes are numbered over the whole run: the ranks, then the workers.
  [[nodiscard]] int64_t machine_of(int64_t process) const;
  /// The process's index among those on its machine.
  [[nodiscard]] int64_t local_index_of(int64_t process) const {
    return process - processes_before(machine_of(process));
  }
  [[nodiscard]] int64_t ranks_on(int64_t machine) const;
  [[nodiscard]] int64_t workers_on(int64_t machine) const;

  /// The largest shard size that keeps each replica on one machine. If that is 1 although a machine
  /// has several ranks, returns the number of all ranks.
  [[nodiscard]] int64_t local_shard_size() const;

 private:
  [[nodiscard]] int64_t processes_before(int64_t machine) const;

  int64_t ranks_;
  int64_t processes_;
  int64_t machines_;
};

}  // namespace cohort::run
