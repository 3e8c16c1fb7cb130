#pragma once

#include <ATen/core/Tensor.h>

#include "policy/ops/gpu/kernels/rows.h"

/// Tensors as the kernels take them. A kernel is queued on the stream that its operands were made
/// on, so they may be freed as soon as it is launched.
namespace cohort::policy::gpu {

template <typename Value>
Value* pointer_to(const at::Tensor& tensor) {
  TORCH_INTERNAL_ASSERT(!tensor.is_cpu() && tensor.is_contiguous());
  return tensor.data_ptr<Value>();
}

inline Rows rows_of(const at::Tensor& matrix) {
  TORCH_INTERNAL_ASSERT(!matrix.is_cpu() && matrix.dim() == 2 &&
                        (matrix.stride(1) == 1 || matrix.size(1) == 1));
  const at::ScalarType type = matrix.scalar_type();
  TORCH_INTERNAL_ASSERT(type == at::kFloat || type == at::kBFloat16 || type == at::kHalf);
  const Dtype dtype = type == at::kFloat  ? Dtype::kF32
                      : type == at::kHalf ? Dtype::kF16
                                          : Dtype::kBf16;
  return {matrix.data_ptr(), dtype, matrix.size(1), matrix.stride(0)};
}

/// Views a vector as one row. An undefined tensor gives a row with no data.
inline Rows row_of(const at::Tensor& vector) {
  return vector.defined() ? rows_of(vector.view({1, -1})) : Rows{};
}

/// Views [tokens, heads, head_dim] as a matrix with one row for each token.
inline Rows tokens_of(const at::Tensor& heads) { return rows_of(heads.view({heads.size(0), -1})); }

}  // namespace cohort::policy::gpu
