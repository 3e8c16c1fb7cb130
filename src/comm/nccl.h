#pragma once

#include <c10/core/Device.h>
#include <c10/util/intrusive_ptr.h>

#include <chrono>
#include <string>

namespace c10d {
class Backend;
class Store;
}  // namespace c10d

/// Defined beside the functions of policy/gpu.h.
namespace cohort::comm {

struct NcclOptions {
  std::string name;
  c10::Device device;
  std::chrono::milliseconds timeout;
  bool stays_local;

  /// If so, a wait blocks the host, and an error aborts the group and throws. If not, a wait only
  /// orders the current stream after the group's own, and an error ends the process.
  bool may_fail;
};

/// Such as "NCCL 2.27.5". It is empty in a build without.
std::string nccl_version();

c10::intrusive_ptr<c10d::Backend> make_nccl(const c10::intrusive_ptr<c10d::Store>& store, int rank,
                                            int size, const NcclOptions& options);

}  // namespace cohort::comm
