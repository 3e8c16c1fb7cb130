#pragma once

#include <ATen/core/Tensor.h>

/// FP8 matmuls by torchao's rowwise recipe: e4m3, with one power-of-two scale for each row or
/// column that the product sums along. A token's scale therefore does not depend on other tokens.
namespace cohort::policy::fp8 {

/// Quantises the matrix to FP8 and back to bf16. `depth` is the dimension that the product sums
/// along. bf16 holds every such value exactly, so a bf16 matmul of the results is the FP8 matmul.
at::Tensor rounded(const at::Tensor& matrix, int64_t depth);

/// Rounds a size up to a multiple of 16, which CUDA's FP8 matmul requires.
constexpr int64_t aligned(int64_t size) { return (size + 15) / 16 * 16; }

/// A matrix that is quantised row by row, and padded with zeros to aligned sizes.
struct Operand {
  at::Tensor values;
  at::Tensor inverse_scales;  // fp32, one for each row
  int64_t rows;               // without the padding
};

/// Returns left · rightᵀ in bf16. A GPU computes it with ATen's FP8 matmul.
at::Tensor product(const Operand& left, const Operand& right);
at::Tensor product(const at::Tensor& left, const at::Tensor& right);

}  // namespace cohort::policy::fp8
