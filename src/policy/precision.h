#pragma once

#include <cstdint>

namespace cohort::policy {

enum class Precision : uint8_t { kBf16Mixed, kFp32 };

enum class Kernels : uint8_t { kTuned, kReference };

}  // namespace cohort::policy
