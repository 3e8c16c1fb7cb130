#pragma once

#include <cstdint>

#include "policy/quantization.h"

namespace cohort::policy::cpu {

enum class Dtype : uint8_t { kF32, kBf16, kF16 };

/// A view of row-major memory. The kernels take these in place of tensors, so that the files that
/// are compiled once per instruction set need no LibTorch header.
struct Matrix {
  void* data = nullptr;
  Dtype dtype = Dtype::kF32;
  int64_t rows = 0;
  int64_t columns = 0;

  template <typename T>
  [[nodiscard]] T* row(int64_t index) const {
    return static_cast<T*>(data) + (index * columns);
  }
};

/// A view of a matrix in four bits.
struct QuantizedRows {
  const QuantBlock* blocks = nullptr;
  Quantization format = Quantization::kNf4;
  int64_t rows = 0;
  int64_t blocks_in_row = 0;
};

}  // namespace cohort::policy::cpu
