#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <span>
#include <vector>

namespace cohort::policy {

/// Returns a checksum of each contiguous tensor's bytes, computed on their device. A CPU and a GPU
/// give the same ones. The host waits once, and receives nothing but the checksums.
std::vector<uint64_t> checksums_of(std::span<const at::Tensor> tensors);

}  // namespace cohort::policy
