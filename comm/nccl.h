#pragma once

#include <c10/core/Device.h>
#include <c10/util/intrusive_ptr.h>

#include <chrono>
#include <string>

namespace c10d {
class Backend;
class Store;
}  // namespace c10d

/// c10d's NCCL backend. These functions are defined beside those of policy/gpu.h.
namespace cohort::comm {

/// How long NCCL may take to connect a group that may fail, once all its members have arrived.
/// PyTorch reads this only once, so it is the same for all groups of a process.
constexpr std::chrono::seconds kNcclConnectTimeout(120);

struct NcclOptions {
  std::string name;
  c10::Device device;
  std::chrono::milliseconds timeout;
  bool stays_local;  // all members are on this machine

  /// If true, a wait blocks the host, and an error aborts the process group and throws. If false, a
  /// wait only orders the current CUDA stream after NCCL's, and an error ends the process.
  bool may_fail;
};

/// The version, such as "NCCL 2.27.5". Empty in a build without NCCL.
std::string nccl_version();

c10::intrusive_ptr<c10d::Backend> make_nccl(const c10::intrusive_ptr<c10d::Store>& store, int rank,
                                            int size, const NcclOptions& options);

}  // namespace cohort::comm
