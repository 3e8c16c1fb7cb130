#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <span>

namespace cohort::policy {

/// Copies a host tensor to a device without waiting for the work that is queued there.
at::Tensor upload(const at::Tensor& values, at::Device device);

/// Returns the tensor itself if it is on the CPU, and otherwise a copy in pinned memory.
at::Tensor on_host(const at::Tensor& values);

/// Returns the tensor itself if it is on the CPU, and otherwise uninitialized pinned memory of its
/// size, for a tensor that will be overwritten whole.
at::Tensor empty_on_host(const at::Tensor& values);

/// Returns the ids as an int64 tensor.
at::Tensor index_tensor(std::span<const int32_t> ids, at::Device device);

}  // namespace cohort::policy
