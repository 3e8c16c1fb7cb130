#pragma once

#include <c10/core/Device.h>

#include <cstdint>
#include <filesystem>

namespace cohort::rollout {

/// The bytes that this process could still allocate.
int64_t free_memory(c10::Device device);

/// The least that the machine, this process's cgroups and its rlimits leave. /proc and /sys lie
/// under `root`.
int64_t free_host_memory(const std::filesystem::path& root = "/");

}  // namespace cohort::rollout
