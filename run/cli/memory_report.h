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
};

/// Describes this machine, on which the processes of `running` count as free memory.
Hardware this_machine(const Config& config, const ProcessMemory& running);

/// The lines in which `cohort check` estimates each process's memory, with a warning and its remedy
/// if the run will not fit.
std::string report_memory(const Config& config, const policy::ModelConfig& model,
                          const PromptLengths& prompts, const ProcessMemory& measured,
                          const Hardware& hardware);

}  // namespace cohort::run
