#include "run/cluster/devices.h"

#include <torch/version.h>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "base/environment.h"
#include "base/errors.h"
#include "comm/nccl.h"
#include "comm/protocol/peer_names.h"
#include "policy/gpu.h"
#include "policy/ops/cpu/instruction_sets.h"

namespace cohort::run {
namespace {

namespace gpu = policy::gpu;

void check_capability(const gpu::Properties& properties, policy::Precision precision) {
  const auto require = [&](int capability, std::string_view who, std::string_view remedy) {
    if (properties.capability >= capability) return;
    throw BadInput(fmt::format("{} has compute capability {:.1f}, but {} needs {:.1f}. Set {}.",
                               properties.name, properties.capability / 10.0, who,
                               capability / 10.0, remedy));
  };
  require(80, "cohort", "device: cpu");
  if (precision == policy::Precision::kFp8Mixed)
    require(89, "fp8-mixed", "precision.mode: bf16-mixed");
}

std::string choose_instruction_set() {
  const std::vector<std::string> sets = policy::cpu::instruction_sets();
  std::string asked = environment_variable("COHORT_INSTRUCTION_SET");
  if (asked.empty()) return sets.front();
  if (std::ranges::count(sets, asked) == 0) {
    throw BadInput(fmt::format(
        "COHORT_INSTRUCTION_SET is {:.40}, which is not among those that cohort --version lists.",
        asked));
  }
  policy::cpu::use_instruction_set(asked);
  return asked;
}

}  // namespace

bool uses_gpus(Device setting) {
  if (setting == Device::kCpu) return false;
  if (gpu::count() > 0 || setting == Device::kAuto) return gpu::count() > 0;
  throw BadInput(
      gpu::toolkit().empty()
          ? "device is cuda, but this build has no CUDA. Build with COHORT_BUILD=cuda, or set "
            "device: cpu."
          : "device is cuda, but no GPU is visible. Check nvidia-smi and CUDA_VISIBLE_DEVICES, or "
            "set device: cpu.");
}

GpuShare share_gpus(Device setting, const comm::MachineInfo& machine_info, int64_t gpus) {
  const int64_t processes = machine_info.ranks + machine_info.workers;
  const int64_t fewest =
      std::max<int64_t>(1, machine_info.ranks);  // NCCL refuses two ranks on one GPU
  if (const int64_t needed = setting == Device::kCuda ? fewest : processes; gpus < needed) {
    throw BadInput(fmt::format(
        "{} has {} visible GPU{}, but needs {} for its {}. Use fewer, spread them over more "
        "machines with a launcher, or set {}.",
        machine_info.machine > 0 ? comm::machine_name(machine_info.machine) : "This machine", gpus,
        gpus == 1 ? "" : "s", needed,
        machine_info.ranks == 0        ? "rollout.workers"
        : needed == machine_info.ranks ? "learner.ranks"
                                       : "learner.ranks and rollout.workers",
        gpus < fewest ? "device: cpu" : "device: cuda to let workers share GPUs"));
  }
  const int64_t first_shared = gpus > machine_info.ranks ? machine_info.ranks : 0;
  const auto gpu_of = [&](int64_t place) {
    return place < gpus ? place : first_shared + ((place - gpus) % (gpus - first_shared));
  };
  GpuShare share{gpu_of(machine_info.local_index), 0};
  for (int64_t place = 0; place < processes; ++place)
    share.processes += gpu_of(place) == share.index ? 1 : 0;
  return share;
}

GpuShare choose_gpu(const Config& config, const comm::MachineInfo& machine_info) {
  const GpuShare share = share_gpus(config.device, machine_info, gpu::count());
  check_capability(gpu::properties(share.index), config.precision);
  return share;
}

void DeviceInfo::make_room_for_others() const {
  if (!device.is_cpu() && processes > 1) gpu::release_memory();
}

DeviceInfo open_device(const Config& config, const comm::MachineInfo& machine_info) {
  const bool has_joined = machine_info.machine < 0;  // it need not be like the run's machines
  if (!(has_joined ? uses_gpus(config.device) : machine_info.on_gpus)) {
    return {.name = choose_instruction_set(),
            .processes = machine_info.ranks +
                         machine_info.workers};  // the ranks beside a worker need room too
  }
  const auto [index, processes] = choose_gpu(config, machine_info);
  const gpu::Properties properties = gpu::properties(index);
  return {gpu::open(index), fmt::format("GPU {}, {}", index, properties.name), properties.uuid,
          processes};
}

std::string describe_build() {
  return fmt::format(
      "PyTorch {}\n{}\nInstruction sets: {}", TORCH_VERSION,
      gpu::toolkit().empty() ? "No CUDA, no NCCL" : gpu::toolkit() + "\n" + comm::nccl_version(),
      fmt::join(policy::cpu::instruction_sets(), ", "));
}

}  // namespace cohort::run
