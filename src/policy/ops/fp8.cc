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

/// CUDA wants row-major operands whose sizes are multiples of 16.
at::Tensor aligned(const at::Tensor& matrix) {
  return at::constant_pad_nd(matrix, {0, -matrix.size(1) & 15, 0, -matrix.size(0) & 15})
      .contiguous();
}

}  // namespace

at::Tensor rounded(const at::Tensor& matrix, int64_t depth) {
  const auto [values, scales] = quantise(matrix, depth);
  return values.to(at::kFloat).div_(scales).to(at::kBFloat16);
}

at::Tensor product(const at::Tensor& left, const at::Tensor& right) {
  const Quantised rows = quantise(aligned(left), 1);
  const Quantised columns = quantise(aligned(right), 1);
  return at::_scaled_mm(rows.values, columns.values.t(), rows.scales.reciprocal(),
                        columns.scales.reciprocal().t(), {}, {}, at::kBFloat16)
      .narrow(0, 0, left.size(0))
      .narrow(1, 0, right.size(0))
      .contiguous();
}

}  // namespace cohort::policy::fp8
