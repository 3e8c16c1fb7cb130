#include "policy/upload.h"

#include <ATen/ops/tensor.h>

namespace cohort::policy {

at::Tensor upload(const at::Tensor& values, at::Device device) {
  if (device.is_cpu()) return values;
  return values.pin_memory().to(device, values.scalar_type(), /*non_blocking=*/true);
}

at::Tensor index_tensor(std::span<const int32_t> ids, at::Device device) {
  return upload(at::tensor(at::ArrayRef<int32_t>(ids.data(), ids.size()), at::kLong), device);
}

}  // namespace cohort::policy
