#pragma once

#include <ATen/core/Tensor.h>

/// torchao's rowwise recipe: e4m3, with one power-of-two scale for each line that a product sums
/// along. A token's scale therefore ignores its neighbours.
namespace cohort::policy::fp8 {

/// Returns the matrix as FP8 sees it, with one scale for each line along `depth`. bf16 holds every
/// such value, so a bf16 matmul of the results is the FP8 matmul.
at::Tensor rounded(const at::Tensor& matrix, int64_t depth);

/// CUDA's FP8 matmul wants sizes that are multiples of 16.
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
