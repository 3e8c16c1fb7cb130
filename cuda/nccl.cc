#include "comm/nccl.h"

#include <nccl.h>

#include <fmt/format.h>
#include <cstdlib>

#include "policy/gpu.h"

#define USE_C10D_NCCL
// Where both exist, the older one is still PyTorch's own choice.
#if __has_include(<torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>)
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
using Nccl = c10d::ProcessGroupNCCL;
#else
#include <torch/csrc/distributed/c10d/nccl2/ProcessGroupNCCL.hpp>
using Nccl = c10d::nccl2::ProcessGroupNCCL;
#endif

namespace cohort::comm {
namespace {

/// Sets the options that only environment variables can set. The first call adds the variables
/// before NCCL has threads. Later calls only replace values, which is safe while others read.
void set_variables(const NcclOptions& options) {
  // NOLINTBEGIN(concurrency-mt-unsafe)
  const auto set = [](const char* name, const std::string& value) {
    setenv(name, value.c_str(), /*replace=*/1);
  };
  set("TORCH_NCCL_BLOCKING_WAIT", options.may_fail ? "1" : "0");  // each group reads it anew
  set("TORCH_NCCL_NONBLOCKING_TIMEOUT", std::to_string(kNcclConnectTimeout.count()));
  set("TORCH_NCCL_DUMP_ON_TIMEOUT", "0");  // or a thread polls the store, and delays the exit
  if (options.stays_local) set("NCCL_SOCKET_IFNAME", "=lo");
  setenv("NCCL_RAS_ENABLE", "0", /*replace=*/0);  // it listens on a fixed port
  // NOLINTEND(concurrency-mt-unsafe)
}

}  // namespace

std::string nccl_version() {
  int code = 0;
  ncclGetVersion(&code);
  return fmt::format("NCCL {}.{}.{}", code / 10000, code / 100 % 100, code % 100);
}

c10::intrusive_ptr<c10d::Backend> make_nccl(const c10::intrusive_ptr<c10d::Store>& store, int rank,
                                            int size, const NcclOptions& options) {
  set_variables(options);
  policy::gpu::release_memory();  // NCCL cannot use what LibTorch's allocator has cached
  // `config` grows with NCCL's version, so it is never copied, and no field after it is touched.
  const auto settings = Nccl::Options::create(/*is_high_priority_stream=*/true);
  settings->timeout = options.timeout;
  settings->group_name = options.name;
  settings->config.blocking = options.may_fail ? 0 : 1;  // only a non-blocking one aborts safely
  c10::intrusive_ptr<c10d::Backend> backend =
      c10::make_intrusive<Nccl>(store, rank, size, settings);
  backend->setBoundDeviceId(options.device);
  backend->eagerConnectSingleDevice(options.device);
  return backend;
}

}  // namespace cohort::comm
