#include "policy/ops/fp8.h"

#include <ATen/ops/_scaled_mm.h>
#include <ATen/ops/constant_pad_nd.h>

namespace cohort::policy::fp8 {
namespace {

struct Quantised {
  at::Tensor values;
  at::Tensor scales;  // fp32, which the values were multiplied by
};

/// An infinity gets a scale of 0 and so becomes NaN. The cast alone would saturate and hide it.
Quantised quantise(const at::Tensor& matrix, int64_t depth) {
  constexpr double kLargest = 448;
  constexpr int32_t kExponentBits = 0x7F800000;
  const at::Tensor peaks = matrix.abs().amax(depth, /*keepdim=*/true).to(at::kDouble);
  const at::Tensor exact = peaks.new_full({1}, kLargest).div(peaks.clamp_min(1e-12)).to(at::kFloat);
  const at::Tensor scales = exact.view(at::kInt).bitwise_and(kExponentBits).view(at::kFloat);
  return {matrix.mul(scales).clamp_(-kLargest, kLargest).to(at::kFloat8_e4m3fn), scales};
}

Operand operand_of(const at::Tensor& matrix) {
  const auto padding = [&](int64_t dim) { return aligned(matrix.size(dim)) - matrix.size(dim); };
  const auto [values, scales] =
      quantise(at::constant_pad_nd(matrix, {0, padding(1), 0, padding(0)}).contiguous(), 1);
  return {values, scales.reciprocal(), matrix.size(0)};
}

/// Asserts what CUDA's FP8 matmul requires, so that a run on a CPU catches a violation too.
void check(const Operand& operand) {
  const auto& [values, scales, rows] = operand;
  TORCH_INTERNAL_ASSERT(values.scalar_type() == at::kFloat8_e4m3fn && values.is_contiguous());
  TORCH_INTERNAL_ASSERT(values.size(0) % 16 == 0 && values.size(1) % 16 == 0);
  TORCH_INTERNAL_ASSERT(scales.scalar_type() == at::kFloat && scales.is_contiguous() &&
                        scales.numel() == values.size(0));
  for (const at::Tensor& tensor : {values, scales})
    TORCH_INTERNAL_ASSERT(reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % 16 == 0);
}

}  // namespace

at::Tensor rounded(const at::Tensor& matrix, int64_t depth) {
  const auto [values, scales] = quantise(matrix, depth);
  return values.to(at::kFloat).div_(scales).to(at::kBFloat16);
}

at::Tensor product(const Operand& left, const Operand& right) {
  check(left);
  check(right);
  const at::Tensor rows = left.inverse_scales.view({-1, 1});
  const at::Tensor columns = right.inverse_scales.view({1, -1});
  // Row-major times column-major, and bf16 is the one result that all versions give. On a CPU,
  // LibTorch 2.10 takes only one scale for a whole matrix.
  const at::Tensor padded =
      left.values.is_cpu()
          ? left.values.to(at::kFloat).mul(rows).mm(right.values.t().to(at::kFloat).mul(columns))
          : at::_scaled_mm(left.values, right.values.t(), rows, columns, {}, {}, at::kBFloat16);
  return padded.narrow(0, 0, left.rows).narrow(1, 0, right.rows).to(at::kBFloat16).contiguous();
}

at::Tensor product(const at::Tensor& left, const at::Tensor& right) {
  return product(operand_of(left), operand_of(right));
}

}  // namespace cohort::policy::fp8
