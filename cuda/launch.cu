#include "cuda/block.h"
#include "cuda/launch.h"

namespace cohort::policy::gpu {
namespace {

template <typename Arithmetic>
__global__ void __launch_bounds__(kMostThreads) run(const Arithmetic arithmetic) {
  arithmetic(Block{}, blockIdx.x);
}

}  // namespace

void launch_on(cudaStream_t stream, const Kernel& kernel, int64_t rows, int64_t width) {
  std::visit(
      [&](const auto& arithmetic) {
        run<<<static_cast<unsigned>(rows), count_threads(width), 0, stream>>>(arithmetic);
      },
      kernel);
}

}  // namespace cohort::policy::gpu
