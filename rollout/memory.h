#pragma once

#include <c10/core/Device.h>

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string_view>

namespace cohort::rollout {

/// Reads the number that follows the word `label` in a file of /proc or /sys, or the file's first
/// word if `label` is empty.
std::optional<int64_t> number_after(const std::filesystem::path& path, std::string_view label);

/// The bytes that this process could still allocate.
int64_t free_memory(c10::Device device);

/// The free bytes of host memory: the least that the machine, this process's cgroups and its
/// rlimits allow. /proc and /sys are looked up under `root`.
int64_t free_host_memory(const std::filesystem::path& root = "/");

}  // namespace cohort::rollout
