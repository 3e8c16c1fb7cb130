#pragma once

#include <c10/core/ScalarType.h>

#include <cstdint>

namespace cohort::policy {

enum class Precision : uint8_t { kBf16Mixed, kFp16Mixed, kFp8Mixed, kFp32, kBf16Pure };

/// How fp32 weights become 16-bit values. policy/ops/dither.h explains the first.
enum class Rounding : uint8_t { kDither, kNearest };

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

/// Only the mixed modes choose a Rounding. bf16-pure is there to show what plain rounding loses.
constexpr bool is_mixed(Precision precision) {
  return master_dtype(precision) != compute_dtype(precision);
}

}  // namespace cohort::policy
