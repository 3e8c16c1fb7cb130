#pragma once

#include <array>
#include <cstdint>

/// Frozen matrices in four bits. A weight is one of 16 levels, times a scale that it shares with
/// its neighbours. That product is made in fp32, and rounded to the nearest of the compute dtype.
namespace cohort::policy {

enum class Quantization : uint8_t {
  kNf4,   // of bitsandbytes
  kMxfp4  // of gpt-oss's experts
};

/// Consecutive weights of a matrix's row, as they lie in memory in either format.
struct QuantBlock {
  static constexpr int64_t kWeights = 64;
  static constexpr int64_t kBytes = 36;

  std::array<uint8_t, kWeights / 2> codes;  // each has two weights' levels, the first in its top
  uint32_t scales;  // NF4 has one in fp32. MXFP4 has one in bf16 for each half of the weights.

  /// The bits of a half's scale in fp32.
  [[nodiscard]] constexpr uint32_t scale_bits(Quantization format, int64_t half) const {
    if (format == Quantization::kNf4) return scales;
    return half == 0 ? scales << 16 : scales & 0xFFFF0000;
  }
};
static_assert(sizeof(QuantBlock) == QuantBlock::kBytes);

using Levels = std::array<float, 16>;

/// NF4's are quantiles of a normal distribution, from the QLoRA paper. MXFP4's are all of E2M1.
constexpr Levels levels_of(Quantization format) {
  if (format == Quantization::kMxfp4)
    return {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6};
  return {-1,
          -0.6961928009986877F,
          -0.5250730514526367F,
          -0.39491748809814453F,
          -0.28444138169288635F,
          -0.18477343022823334F,
          -0.09105003625154495F,
          0,
          0.07958029955625534F,
          0.16093020141124725F,
          0.24611230194568634F,
          0.33791524171829224F,
          0.44070982933044434F,
          0.5626170039176941F,
          0.7229568362236023F,
          1};
}

}  // namespace cohort::policy
