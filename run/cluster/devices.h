#pragma once

#include <c10/core/Device.h>

#include <string>

#include "comm/protocol/control.h"
#include "run/config/config.h"

/// Which device each rank and worker computes on.
namespace cohort::run {

/// Whether this machine computes on GPUs. Throws BadInput if it must, and has none.
bool uses_gpus(Device setting);

struct GpuShare {
  int64_t index;
  int64_t processes;  // the processes on that GPU, including this one
};

/// Each process gets a GPU of its own, in order. With `device: cuda` the workers that are left over
/// share the other workers' GPUs, or else the ranks'. Throws BadInput for too few.
GpuShare share_gpus(Device setting, const comm::MachineInfo& machine_info, int64_t gpus);

/// Calls share_gpus() for this machine's GPUs. Also throws BadInput if the GPU's compute capability
/// is too low for the config.
GpuShare choose_gpu(const Config& config, const comm::MachineInfo& machine_info);

/// The device that one process computes on.
struct DeviceInfo {
  c10::Device device = c10::kCPU;
  std::string name;   // for the log
  std::string gpu;    // the GPU's UUID, or empty on a CPU
  int64_t processes;  // the processes that share the device's memory

  /// Releases cached GPU memory if other processes share the GPU. Call it after training on a
  /// batch.
  void make_room_for_others() const;
};

DeviceInfo open_device(const Config& config, const comm::MachineInfo& machine_info);

/// One line for each of the libraries and instruction sets that this build computes with.
std::string describe_build();

}  // namespace cohort::run
