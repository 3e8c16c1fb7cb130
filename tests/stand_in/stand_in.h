#pragma once

#include <c10/core/Device.h>

#include <cstdint>
#include <string_view>

/// A GPU made of host memory, on LibTorch's PrivateUse1. It crashes a program that reads its memory
/// directly, throws for operands of mixed devices, and counts the times that the host would wait.
/// It has one synchronous stream, so it proves nothing about streams, graphs or NCCL.
///
/// Variables: STAND_IN_GPUS (1), STAND_IN_BYTES (of each, 1 GiB), STAND_IN_CAPABILITY (90), and
/// STAND_IN_WAITS, a file to which a process that opened a GPU adds its count as it exits.
namespace cohort::stand_in {

/// Whichever GPU a process opens.
inline const c10::Device kDevice(c10::kPrivateUse1, 0);

int64_t setting(const char* name, int64_t otherwise);
int64_t capacity();
int64_t allocated();
int64_t opened_gpu();

/// The device at work: its memory can be read, and its own copies are no waits of the host.
class Inside {
 public:
  Inside();
  Inside(const Inside&) = delete;
  Inside& operator=(const Inside&) = delete;
  ~Inside();
};

/// Each throws during a capture.
void note_wait(std::string_view cause);
void note_upload();

int64_t waits();
void set_capturing(bool is_capturing);

}  // namespace cohort::stand_in
