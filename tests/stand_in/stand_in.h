#pragma once

#include <ATen/core/boxing/KernelFunction.h>
#include <c10/core/Allocator.h>
#include <c10/core/Device.h>

#include <cstdint>
#include <functional>
#include <string_view>

/// A GPU made of host memory, on LibTorch's PrivateUse1. It crashes a program that reads its memory
/// directly, and throws for operands of mixed devices. Its graphs hold addresses, as CUDA's do. It
/// has one synchronous stream, so it proves nothing about streams.
///
/// Variables: STAND_IN_GPUS (1), STAND_IN_BYTES (of each, 1 GiB), STAND_IN_CAPABILITY (90),
/// STAND_IN_ABORT_S (how long NCCL's abort takes, 0), and STAND_IN_FAULT, which plants one. That is
/// the name of a kernel, which then skips its first row; or `flash_backward`, whose keys' gradient
/// is then a fifth too large; or `replay`, which then leaves out a graph's first kernel.
namespace cohort::stand_in {

/// Whichever GPU a process opens.
inline const c10::Device kDevice(c10::kPrivateUse1, 0);

int64_t setting(const char* name, int64_t otherwise);
int64_t capacity();
int64_t opened_gpu();
int capability();
bool has_fault(std::string_view name);

// memory.cc

c10::Allocator& allocator();
int64_t allocated();

/// The device at work: its memory can be read, and what it does is not recorded.
class Inside {
 public:
  Inside();
  Inside(const Inside&) = delete;
  Inside& operator=(const Inside&) = delete;
  ~Inside();
};
bool is_inside();

/// A graph's claim on the memory that exists now. While it lasts, what is freed of that memory is
/// filled with NaN and not used again. So a stale address gives NaN, or fails check_freed_memory().
class GraphClaim {
 public:
  GraphClaim();
  GraphClaim(const GraphClaim&) = delete;
  GraphClaim& operator=(const GraphClaim&) = delete;
  ~GraphClaim();
};

/// Throws if any of that freed memory has been written.
void check_freed_memory();

// work.cc

bool is_capturing();

/// Each throws during a capture.
void note_wait(std::string_view cause);
void note_upload();

/// Runs a kernel, which a capture also records. It must own no tensor's memory.
void run_kernel(const std::function<void()>& kernel);

/// Does so for an op of ATen. A capture records the addresses of its arguments and results.
using Op = void(const c10::OperatorHandle&, torch::jit::Stack*);
void run_op(Op* compute, const c10::OperatorHandle& op, torch::jit::Stack* stack);

/// The form of an op that LibTorch's dispatcher calls.
template <Op* kCompute>
void as_kernel(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  run_op(kCompute, op, stack);
}

}  // namespace cohort::stand_in
