#pragma once

#include <ATen/core/Tensor.h>

#include <string_view>

#include "policy/ops/dither.h"
#include "policy/precision.h"

namespace cohort::policy {

/// Returns the rule that rounds the parameter `name` to `dtype`, starting at its element `first`.
Dither dither_for(Rounding rounding, at::ScalarType dtype, std::string_view name,
                  int64_t first = 0);

/// Rounds the master weights into `values`. Either may be on any device; the host dithers.
void round_masters(const at::Tensor& masters, const Dither& dither, const at::Tensor& values);

}  // namespace cohort::policy
