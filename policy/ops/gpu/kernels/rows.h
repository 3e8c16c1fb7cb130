#pragma once

#include <c10/macros/Macros.h>
#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <cstdint>
#include <cstring>

namespace cohort::policy::gpu {

enum class Dtype : uint8_t { kF32, kBf16, kF16 };

/// A view of a matrix of any Dtype, whose elements are read and written as fp32.
struct Rows {
  void* data;
  Dtype dtype;
  int64_t width;
  int64_t stride;

  [[nodiscard]] C10_HOST_DEVICE float get(int64_t row, int64_t i) const {
    const int64_t at = (row * stride) + i;
    if (dtype == Dtype::kBf16) return static_cast<const c10::BFloat16*>(data)[at];
    if (dtype == Dtype::kF16) return static_cast<const c10::Half*>(data)[at];
    return static_cast<const float*>(data)[at];
  }

  C10_HOST_DEVICE void set(int64_t row, int64_t i, float value) const {
    const int64_t at = (row * stride) + i;
    if (dtype == Dtype::kBf16) {
      static_cast<c10::BFloat16*>(data)[at] = value;
    } else if (dtype == Dtype::kF16) {
      static_cast<c10::Half*>(data)[at] = value;
    } else {
      static_cast<float*>(data)[at] = value;
    }
  }
};

/// std::bit_cast for device code.
template <typename To, typename From>
C10_HOST_DEVICE To same_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

}  // namespace cohort::policy::gpu
