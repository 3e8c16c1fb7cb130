#pragma once

#include <c10/core/Device.h>

#include <cstdint>
#include <filesystem>

namespace cohort::rollout {

/// The bytes that this process could still allocate.
int64_t free_memory(c10::Device device);

/// The free bytes of host memory: the least that the machine, this process's cgroups and its
/// rlimits allow. /proc and /sys are looked up under `root`.
int64_t free_host_memory(const std::filesystem::path& root = "/");

}  // namespace cohort::rollout
