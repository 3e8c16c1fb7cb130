#pragma once

#include <c10/core/ScalarType.h>

#include <cstdint>

namespace cohort::policy {

enum class Precision : uint8_t { kBf16Mixed, kFp16Mixed, kFp8Mixed, kFp32, kBf16Pure };

enum class Kernels : uint8_t { kTuned, kReference };

/// Of matrices and activations.
constexpr c10::ScalarType compute_dtype(Precision precision) {
  if (precision == Precision::kFp32) return c10::kFloat;
  return precision == Precision::kFp16Mixed ? c10::kHalf : c10::kBFloat16;
}

/// Of the weights that train, their gradients and Adam's state.
constexpr c10::ScalarType master_dtype(Precision precision) {
  return precision == Precision::kBf16Pure ? c10::kBFloat16 : c10::kFloat;
}

}  // namespace cohort::policy
