#include "policy/checksum.h"

#include <ATen/Parallel.h>
#include <ATen/ops/stack.h>

#include "policy/gpu.h"

namespace cohort::policy {
namespace {

/// The team with which a CPU thread runs the GPU's kernel.
struct OneThread {
  static void each(int64_t size, const auto& body) {
    for (int64_t i = 0; i < size; ++i) body(i);
  }
  static uint64_t sum(int64_t size, const auto& term) {
    uint64_t total = 0;
    each(size, [&](int64_t i) { total += term(i); });
    return total;
  }
};

at::Tensor queue_checksum(const at::Tensor& tensor) {
  TORCH_INTERNAL_ASSERT(tensor.is_contiguous());
  const auto size = static_cast<int64_t>(tensor.nbytes());
  const at::Tensor sums = tensor.new_empty({gpu::Checksum::count_rows(size)}, at::kLong);
  const gpu::Checksum kernel{static_cast<const uint8_t*>(tensor.data_ptr()), size,
                             static_cast<uint64_t*>(sums.data_ptr())};
  if (tensor.is_cpu()) {
    at::parallel_for(0, sums.numel(), 16, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) kernel(OneThread(), row);
    });
  } else {
    gpu::launch(kernel, sums.numel(), gpu::Checksum::kWords);
  }
  return sums.sum();
}

}  // namespace

std::vector<uint64_t> checksums_of(std::span<const at::Tensor> tensors) {
  if (tensors.empty()) return {};
  std::vector<at::Tensor> sums(tensors.size());
  std::ranges::transform(tensors, sums.begin(), queue_checksum);
  const at::Tensor all = at::stack(sums).cpu();
  const auto* first = all.const_data_ptr<int64_t>();
  return {first, first + all.numel()};
}

}  // namespace cohort::policy
