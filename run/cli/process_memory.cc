#include "run/cli/process_memory.h"

#include <unistd.h>

#include <filesystem>
#include <string>

#include "rollout/memory.h"

namespace cohort::run {
namespace {

struct Process {
  int64_t id = -1;
  int64_t peak_bytes = 0;
};

Process process_at(const std::filesystem::path& folder) {
  return {rollout::number_after(folder / "status", "Pid:").value_or(-1),
          1024 * rollout::number_after(folder / "status", "VmHWM:").value_or(0)};
}

Process largest_child(const Process& parent) {
  Process largest;
  for (const auto& entry : std::filesystem::directory_iterator("/proc")) {
    if (rollout::number_after(entry.path() / "status", "PPid:") != parent.id) continue;
    const Process child = process_at(entry);
    if (child.peak_bytes > largest.peak_bytes) largest = child;
  }
  return largest;
}

}  // namespace

ProcessMemory measure_processes() {
  const Process supervisor = process_at("/proc/self");
  const Process text_worker = largest_child(supervisor);
  return {supervisor.peak_bytes, text_worker.peak_bytes, largest_child(text_worker).peak_bytes};
}

}  // namespace cohort::run
