#pragma once

#include <cstdint>

namespace cohort::rollout {

/// The bytes that this process could still allocate, within its container's limit if it has one.
int64_t free_memory();

}  // namespace cohort::rollout
