#include "rollout/memory.h"

#include <malloc.h>

#include <algorithm>
#include <fstream>
#include <limits>
#include <optional>
#include <string>

#include "policy/gpu.h"

namespace cohort::rollout {
namespace {

std::optional<int64_t> number_after(const char* path, std::string_view label) {
  std::ifstream file(path);
  for (std::string word; !label.empty() && file >> word && word != label;) {
  }
  int64_t number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

}  // namespace

int64_t free_memory(c10::Device device) {
  if (!device.is_cpu()) return policy::gpu::free_memory();
  constexpr int64_t kUnknown = std::numeric_limits<int64_t>::max() / 1024;
  const int64_t machine = number_after("/proc/meminfo", "MemAvailable:").value_or(kUnknown) * 1024;
  const int64_t limit = number_after("/sys/fs/cgroup/memory.max", "").value_or(kUnknown);
  const int64_t used = number_after("/sys/fs/cgroup/memory.stat", "anon").value_or(0);
  // The heap keeps what earlier steps freed, which the system counts as used.
  return std::min(machine, limit - used) + static_cast<int64_t>(mallinfo2().fordblks);
}

}  // namespace cohort::rollout
