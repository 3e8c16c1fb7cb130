#pragma once

#include <c10/core/Device.h>

#include <string>

#include "comm/messages.h"
#include "run/config.h"

/// Which device each rank and worker computes on.
namespace cohort::run {

/// Whether this machine computes on GPUs. Throws std::invalid_argument if it must, and has none.
bool uses_gpus(Device setting);

struct GpuShare {
  int64_t index;
  int64_t processes;  // on that GPU, with this one
};

/// Each process gets a GPU of its own, in order. With `device: cuda` the workers that are left over
/// share the other workers' GPUs, or else the ranks'. Throws std::invalid_argument for too few.
GpuShare share_gpus(Device setting, const comm::Site& site, int64_t gpus);

/// The same for this machine's GPUs, if they can run the config.
GpuShare choose_gpu(const Config& config, const comm::Site& site);

struct Workplace {
  c10::Device device = c10::kCPU;
  std::string name;   // for the log
  std::string gpu;    // its UUID, or empty
  int64_t processes;  // that share its memory

  /// To be called when a batch is sampled or trained on.
  void make_room_for_others() const;
};

Workplace open_device(const Config& config, const comm::Site& site);

/// One line for each of the libraries and instruction sets that this build computes with.
std::string describe_build();

}  // namespace cohort::run
