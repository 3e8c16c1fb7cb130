#pragma once

#include <c10/core/Device.h>

#include <cstdint>

namespace cohort::rollout {

/// The bytes that this process could still allocate, within its container's limit if it has one.
int64_t free_memory(c10::Device device);

}  // namespace cohort::rollout
