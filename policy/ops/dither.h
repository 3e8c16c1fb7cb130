#pragma once

#include <c10/macros/Macros.h>

#include <bit>
#include <cstdint>

namespace cohort::policy {

/// Rounds fp32 master weights to a 16-bit format without bias.
///
/// A model stored in bf16 starts on that format's grid, so rounding to the nearest value hides each
/// update until a master has moved half a gap. Here each weight has a threshold of its own between
/// any two neighbouring values. The thresholds are uniform, so when many masters move by a
/// hundredth of a gap, one value in a hundred moves by a whole one. They are also fixed, so few
/// values change in a step, and the same masters always give the same values.
///
/// Checkpoints hold only masters, so this arithmetic is part of their format. The CPU's vector
/// loops and the GPU's kernel both inline it.
struct Dither {
  enum class Grid : uint8_t { kNone, kBf16, kFp16 };

  Grid grid = Grid::kNone;
  uint32_t place = 0;  // seeds element 0: the hash of its parameter's name, plus its index there

  /// Returns one of the master's two neighbours on the grid, which converts to that format exactly.
  /// NaN, masters beyond the largest value, and all masters of Grid::kNone are returned as they
  /// are, so that the conversion rounds them to the nearest.
  [[nodiscard]] C10_HOST_DEVICE float operator()(float master, int64_t element) const {
    if (grid == Grid::kNone) return master;
    const uint32_t sign = std::bit_cast<uint32_t>(master) & 0x80000000U;
    const uint32_t magnitude = std::bit_cast<uint32_t>(master) ^ sign;
    const uint32_t noise = noise_at(place + static_cast<uint32_t>(element));
    return std::bit_cast<float>(
        sign | (grid == Grid::kBf16 ? to_bf16(magnitude, noise) : to_fp16(magnitude, noise)));
  }

 private:
  /// A uniform fraction of a gap, in 16 bits: the high half of MurmurHash3's finaliser.
  C10_HOST_DEVICE static uint32_t noise_at(uint32_t x) {
    x = (x ^ (x >> 16)) * 0x85EBCA6BU;
    return ((x ^ (x >> 13)) * 0xC2B2AE35U) >> 16;
  }

  /// Takes and returns the bits of a positive fp32 number, of which bf16 keeps the high 16.
  C10_HOST_DEVICE static uint32_t to_bf16(uint32_t bits, uint32_t noise) {
    constexpr uint32_t kLargest = 0x7F7F0000;
    return bits < kLargest ? (bits + noise) & ~0xFFFFU : bits;
  }

  /// Takes and returns the bits of a positive fp32 number. A normal fp16 value drops the low 13.
  /// Subnormal values are 2^-24 apart, so they are truncated as fixed-point numbers.
  C10_HOST_DEVICE static uint32_t to_fp16(uint32_t bits, uint32_t noise) {
    constexpr uint32_t kSmallestNormal = 0x38800000;
    constexpr uint32_t kLargest = 0x477FE000;
    const uint32_t normal = bits < kLargest ? (bits + (noise >> 3)) & ~0x1FFFU : bits;
    // A mask in place of a branch, with which g++ would not vectorise the conversions.
    const uint32_t if_small = bits < kSmallestNormal ? ~0U : 0;
    const auto fixed_point = static_cast<int32_t>(std::bit_cast<float>(bits & if_small) * 0x1p40F);
    const auto gaps = static_cast<float>((fixed_point + static_cast<int32_t>(noise)) >> 16);
    return std::bit_cast<uint32_t>(gaps * 0x1p-24F) | (normal & ~if_small);
  }
};

}  // namespace cohort::policy
