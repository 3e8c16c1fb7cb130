#pragma once

#include <cstdint>

#include "policy/ops/cpu/matrix.h"

namespace cohort::policy::cpu {

/// One side of a matmul, as `lines` vectors of `depth` elements: the rows of the left matrix, or
/// the columns of the right one. The product sums along the depth.
struct Operand {
  const void* data;
  Dtype dtype;
  int64_t lines;
  int64_t depth;
  bool transposed;  // the memory is [depth, lines], not [lines, depth]
};

inline Operand rows_of(const Matrix& matrix) {
  return {matrix.data, matrix.dtype, matrix.rows, matrix.columns, false};
}
inline Operand columns_of(const Matrix& matrix) {
  return {matrix.data, matrix.dtype, matrix.columns, matrix.rows, true};
}

/// The size of a right operand once it is packed, in 32-bit words.
int64_t packed_size(const Operand& right);

/// Copies a right operand into the layout that matmul() reads on the instruction set in use.
void pack(const Operand& right, uint32_t* packed);

/// A right operand: what pack() has written, or else, for bf16, its lines in four bits.
struct Right {
  const uint32_t* packed = nullptr;
  QuantizedRows quantized;
};

/// Where and how matmul() writes its result.
struct Product {
  Matrix out;                   // [left.lines, at most the packed lines]
  const float* bias = nullptr;  // added to each row
  bool accumulate = false;      // rounds to the dtype of `out`, as autocast would, and adds to it
};

/// Multiplies operands of the same dtype and depth. Each element is one fp32 sum over the depth, in
/// order, so its bits depend on neither the other rows nor the threads.
void matmul(const Operand& left, const Right& right, const Product& product);

}  // namespace cohort::policy::cpu
