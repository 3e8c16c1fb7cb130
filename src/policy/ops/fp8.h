#pragma once

#include <ATen/core/Tensor.h>

/// torchao's rowwise recipe: e4m3, with one power-of-two scale for each line that a product sums
/// along. A token's scale therefore ignores its neighbours.
namespace cohort::policy::fp8 {

/// Returns the matrix as FP8 sees it, with one scale for each line along `depth`. bf16 holds every
/// such value, so a bf16 matmul of the results is the FP8 matmul.
at::Tensor rounded(const at::Tensor& matrix, int64_t depth);

/// Returns left · rightᵀ, from ATen's FP8 matmul.
at::Tensor product(const at::Tensor& left, const at::Tensor& right);

}  // namespace cohort::policy::fp8
