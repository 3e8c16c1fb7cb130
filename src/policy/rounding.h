#pragma once

#include <ATen/core/Tensor.h>

#include <string_view>

#include "policy/ops/dither.h"
#include "policy/precision.h"

namespace cohort::policy {

/// How the elements of the parameter `name`, from `first` on, become values of `dtype`.
Dither dither_for(Rounding rounding, at::ScalarType dtype, std::string_view name,
                  int64_t first = 0);

/// Fills `values` with the rounded `masters`. Either may be on any device; the host does the work.
void round_masters(const at::Tensor& masters, const Dither& dither, const at::Tensor& values);

}  // namespace cohort::policy
