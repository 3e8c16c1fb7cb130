// Lists the kernels and copies that a GPU runs, those of graphs too, for scripts/gpu-check. The
// driver loads it where CUDA_INJECTION64_PATH names it. It stays idle until the file that
// KERNEL_TRACE names exists, and from then on adds lines of "start_ns end_ns name" to it.
#include <cupti.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <thread>

#include "base/environment.h"

namespace {

std::string trace_file() { return cohort::environment_variable("KERNEL_TRACE"); }

void give_buffer(uint8_t** buffer, size_t* bytes, size_t* max_records) {
  *bytes = 8 << 20;
  *buffer = static_cast<uint8_t*>(std::aligned_alloc(64, *bytes));
  *max_records = 0;  // as many as fit
}

void take_buffer(CUcontext /*context*/, uint32_t /*stream*/, uint8_t* buffer, size_t /*bytes*/,
                 size_t used_bytes) {
  std::ofstream file(trace_file(), std::ios::app);
  CUpti_Activity* record = nullptr;
  while (cuptiActivityGetNextRecord(buffer, used_bytes, &record) == CUPTI_SUCCESS) {
    // Later versions of these records only add fields at their end.
    if (record->kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) {
      const auto* kernel = reinterpret_cast<CUpti_ActivityKernel9*>(record);
      file << kernel->start << ' ' << kernel->end << ' '
           << std::string_view(kernel->name).substr(0, 200) << '\n';
    } else if (record->kind == CUPTI_ACTIVITY_KIND_MEMCPY) {
      const auto* copy = reinterpret_cast<CUpti_ActivityMemcpy5*>(record);
      file << copy->start << ' ' << copy->end << " memcpy\n";
    }
  }
  std::free(buffer);
}

/// It lasts as long as the process.
[[noreturn]] void trace() {
  const auto pause = [] { std::this_thread::sleep_for(std::chrono::milliseconds(100)); };
  while (!std::filesystem::exists(trace_file())) pause();
  cuptiActivityRegisterCallbacks(give_buffer, take_buffer);
  cuptiActivityEnable(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL);
  cuptiActivityEnable(CUPTI_ACTIVITY_KIND_MEMCPY);
  for (;; pause()) cuptiActivityFlushAll(0);
}

}  // namespace

extern "C" int InitializeInjection() {  // NOLINT(readability-identifier-naming)
  std::thread(trace).detach();
  return 1;
}
