#pragma once

#include <cstdint>

#include "policy/ops/cpu/matrix.h"

namespace cohort::policy::cpu {

/// One side of a product, as `lines` vectors of `depth` elements: the rows of the left matrix, or
/// the columns of the right one.
struct Factor {
  const void* data;
  Dtype dtype;
  int64_t lines;
  int64_t depth;
  bool transposed;  // the memory is [depth, lines], not [lines, depth]
};

inline Factor rows_of(const Matrix& matrix) {
  return {matrix.data, matrix.dtype, matrix.rows, matrix.columns, false};
}
inline Factor columns_of(const Matrix& matrix) {
  return {matrix.data, matrix.dtype, matrix.columns, matrix.rows, true};
}

/// The size of a right factor once it is packed, in 32-bit words.
int64_t packed_size(const Factor& right);

/// Lays a right factor out in panels for the present instruction set.
void pack(const Factor& right, uint32_t* packed);

struct Product {
  Matrix out;                   // [left.lines, at most the packed lines]
  const float* bias = nullptr;  // added to each row
  bool accumulate = false;      // adds to `out`
};

/// Multiplies factors of one dtype and depth. Each element is one fp32 chain over the depth, in
/// order, so its bits depend on neither the other rows nor the threads.
void matmul(const Factor& left, const uint32_t* packed_right, const Product& product);

}  // namespace cohort::policy::cpu
