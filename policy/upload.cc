#include "policy/upload.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>

namespace cohort::policy {

at::Tensor upload(const at::Tensor& values, at::Device device) {
  if (device.is_cpu()) return values;
  return values.pin_memory().to(device, values.scalar_type(), /*non_blocking=*/true);
}

at::Tensor on_host(const at::Tensor& values) {
  return values.is_cpu() ? values : empty_on_host(values).copy_(values);
}

at::Tensor empty_on_host(const at::Tensor& values) {
  if (values.is_cpu()) return values;
  return at::empty(values.sizes(), values.options().device(at::kCPU).pinned_memory(true));
}

at::Tensor index_tensor(std::span<const int32_t> ids, at::Device device) {
  return upload(at::tensor(at::ArrayRef<int32_t>(ids.data(), ids.size()), at::kLong), device);
}

}  // namespace cohort::policy
