#include "policy/gpu.h"

#include <ATen/Context.h>
#include <ATen/cuda/CUDAGraph.h>
#include <c10/core/Event.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>

#include <fmt/format.h>

#include "cuda/launch.h"

namespace cohort::policy::gpu {
namespace {

int64_t unreserved_memory() {
  size_t free = 0;
  size_t total = 0;
  C10_CUDA_CHECK(cudaMemGetInfo(&free, &total));
  return static_cast<int64_t>(free);
}

/// Makes the stream `later` wait for the work that is now queued on `earlier`.
void queue_after(c10::Stream later, c10::Stream earlier) {
  c10::Event event(c10::kCUDA);
  event.record(earlier);
  event.block(later);
}

}  // namespace

std::string toolkit() {
  return fmt::format("CUDA {}.{}", CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10);
}

int64_t count() { return c10::cuda::device_count(); }

Properties properties(int64_t index) {
  cudaDeviceProp device{};
  C10_CUDA_CHECK(cudaGetDeviceProperties(&device, static_cast<int>(index)));
  std::string uuid;
  for (const char byte : device.uuid.bytes)
    uuid += fmt::format("{:02x}", static_cast<uint8_t>(byte));
  return {device.name, uuid, (10 * device.major) + device.minor,
          static_cast<int64_t>(device.totalGlobalMem)};
}

c10::Device open(int64_t index) {
  const c10::Device device(c10::kCUDA, static_cast<c10::DeviceIndex>(index));
  c10::cuda::set_device(device.index());
  at::globalContext().lazyInitDevice(c10::kCUDA);
  // By default cuBLAS may add partial sums in 16 bits.
  at::globalContext().setAllowBF16ReductionCuBLAS(false);
  at::globalContext().setAllowFP16ReductionCuBLAS(false);
  return device;
}

int64_t free_memory() {
  const auto held = c10::cuda::CUDACachingAllocator::getDeviceStats(c10::cuda::current_device());
  // What is free inside a block that is partly in use cannot hold a large tensor.
  return unreserved_memory() + held.reserved_bytes[0].current - held.active_bytes[0].current -
         held.inactive_split_bytes[0].current;
}

void release_memory() { c10::cuda::CUDACachingAllocator::emptyCache(); }

void launch(const Kernel& kernel, int64_t rows, int64_t width) {
  if (rows == 0) return;
  launch_on(c10::cuda::getCurrentCUDAStream(), kernel, rows, width);
  C10_CUDA_KERNEL_LAUNCH_CHECK();
}

std::function<void()> capture(const std::function<void()>& work) {
  // The default stream cannot be captured. The first graph is never destroyed, since a pool that
  // has lost its last graph cannot be used again.
  static const c10::cuda::CUDAStream side = c10::cuda::getStreamFromPool();
  static const auto pool = at::cuda::graph_pool_handle();
  const auto graph = std::make_shared<at::cuda::CUDAGraph>();
  [[maybe_unused]] static const auto* const first = new std::shared_ptr(graph);

  const c10::cuda::CUDAStream main = c10::cuda::getCurrentCUDAStream();
  queue_after(side, main);
  const c10::cuda::CUDAStreamGuard on_side(side);
  work();  // cuBLAS makes its handle and its workspace for this stream
  queue_after(main, side);
  // A capture can neither use the allocator's spare blocks nor make it give them up.
  if (unreserved_memory() < (int64_t{2} << 30)) release_memory();
  // NCCL's watchdog queries events meanwhile, which the global mode forbids.
  graph->capture_begin(pool, cudaStreamCaptureModeThreadLocal);
  try {
    work();
  } catch (...) {
    const std::exception_ptr cause = std::current_exception();
    try {
      graph->capture_end();  // the destructor would leave the stream capturing
    } catch (const c10::Error&) {
      std::rethrow_exception(cause);
    }
    throw;
  }
  graph->capture_end();
  return [graph] { graph->replay(); };
}

}  // namespace cohort::policy::gpu
