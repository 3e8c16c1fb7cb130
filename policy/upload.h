#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <span>

namespace cohort::policy {

/// Copies a host tensor to a device without waiting for the work that is queued there.
at::Tensor upload(const at::Tensor& values, at::Device device);

/// Returns the ids as an int64 tensor.
at::Tensor index_tensor(std::span<const int32_t> ids, at::Device device);

}  // namespace cohort::policy
