// A build without CUDA counts no GPU, so nothing calls the rest.
#include <stdexcept>

#include "comm/nccl.h"
#include "policy/gpu.h"

namespace cohort {
namespace {

[[noreturn]] void absent() { throw std::logic_error("This build has no CUDA."); }

}  // namespace

namespace policy::gpu {

std::string toolkit() { return ""; }
int64_t count() { return 0; }
Properties properties(int64_t /*index*/) { absent(); }
c10::Device open(int64_t /*index*/) { absent(); }
int64_t free_memory() { absent(); }
void release_memory() { absent(); }
void launch(const Kernel& /*kernel*/, int64_t /*rows*/, int64_t /*width*/) { absent(); }
std::function<void()> capture(const std::function<void()>& /*work*/) { absent(); }

}  // namespace policy::gpu

std::string comm::nccl_version() { return ""; }

c10::intrusive_ptr<c10d::Backend> comm::make_nccl(const c10::intrusive_ptr<c10d::Store>& /*store*/,
                                                  int /*rank*/, int /*size*/,
                                                  const NcclOptions& /*options*/) {
  absent();
}

}  // namespace cohort
