#pragma once

#include <c10/core/ScalarType.h>

#include <cstdint>

namespace cohort::policy {

/// The number formats of a run. The mixed modes keep fp32 master weights and compute in 16 bits;
/// fp8-mixed is bf16-mixed with FP8 matmuls in the blocks.
enum class Precision : uint8_t { kBf16Mixed, kFp16Mixed, kFp8Mixed, kFp32, kBf16Pure };

/// How fp32 master weights are rounded to 16 bits. kDither is stochastic rounding with a fixed
/// threshold for each weight (policy/ops/dither.h).
enum class Rounding : uint8_t { kDither, kNearest };

/// Which implementation of the ops runs: cohort's own kernels, or plain ATen.
enum class Kernels : uint8_t { kTuned, kReference };

/// The dtype of the weight matrices and activations that the decoder computes with.
constexpr c10::ScalarType compute_dtype(Precision precision) {
  if (precision == Precision::kFp32) return c10::kFloat;
  return precision == Precision::kFp16Mixed ? c10::kHalf : c10::kBFloat16;
}

/// The dtype of the master weights, their gradients and Adam's moments.
constexpr c10::ScalarType master_dtype(Precision precision) {
  return precision == Precision::kBf16Pure ? c10::kBFloat16 : c10::kFloat;
}

/// Whether the master weights are wider than the compute dtype. Only then does Rounding apply:
/// bf16-pure exists to show what plain rounding loses.
constexpr bool is_mixed(Precision precision) {
  return master_dtype(precision) != compute_dtype(precision);
}

}  // namespace cohort::policy
