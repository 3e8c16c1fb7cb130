#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/arange.h>

#include <span>

namespace cohort::policy {

/// Dither as docs/file-formats.md defines it, in fp64 and without bit patterns. It is for flat
/// masters within the range of `dtype`.
inline at::Tensor dither_in_fp64(const at::Tensor& masters, at::ScalarType dtype, uint32_t place) {
  const at::Tensor noise = at::arange(masters.numel(), at::kDouble);
  for (double& share : std::span(noise.data_ptr<double>(), noise.numel())) {
    uint32_t x = place++;
    x = (x ^ (x >> 16)) * 0x85EBCA6B;
    x = (x ^ (x >> 13)) * 0xC2B2AE35;
    share = (x >> 16) / 65536.0;
  }
  const auto [digits, lowest_exponent] =
      dtype == at::kHalf ? std::pair{10, -14} : std::pair{7, -126};
  const at::Tensor size = masters.to(at::kDouble).abs();
  const at::Tensor gap = size.log2().floor().clamp_min(lowest_exponent).sub(digits).exp2();
  return size.div(gap).add(noise).floor().mul(gap).copysign(masters).to(dtype);
}

}  // namespace cohort::policy
