#pragma once

#include <optional>
#include <string>

#include "run/cli/estimate.h"
#include "run/cli/process_memory.h"

namespace cohort::run {

/// The machine on which `cohort check` imagines all of a run's processes.
struct Hardware {
  bool on_gpu = false;
  int64_t gpus = 0;
  int64_t threads = 1;
  /// The bytes of one GPU, or those of the host that the run could have. It is unset for a run on
  /// GPUs if there is none here.
  std::optional<double> bytes;
  bool has_other_machines = false;  // whose GPUs may differ
};

/// Describes this machine, on which the processes of `running` count as free memory.
Hardware this_machine(const RunPlan& plan, const ProcessMemory& running);

/// Describes the GPUs of a run's machines, which are taken to be like this one's.
Hardware gpus_of(int64_t machines);

/// Throws BadInput if a GPU cannot hold even the weights and the optimizer's state. The workload
/// needs no prompts. With other machines it checks only a rank, since this one is sure to have one.
void refuse_oversized_weights(const RunPlan& plan, const Workload& workload,
                              const Hardware& hardware);

/// The value of learner.micro_batch_tokens for a config that leaves it unset.
int64_t default_micro_batch_tokens(const RunPlan& plan, const Workload& workload,
                                   const Hardware& hardware);

/// Settles that key and learner.activation_checkpointing, where a plan leaves them open.
void fit_to_memory(RunPlan& plan, const Workload& workload, const Hardware& hardware);

/// The lines in which `cohort check` estimates each process's memory, with a warning and its remedy
/// if the run will not fit.
std::string report_memory(RunPlan plan, const Workload& workload, const ProcessMemory& measured,
                          const Hardware& hardware);

}  // namespace cohort::run
