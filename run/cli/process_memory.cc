#include "run/cli/process_memory.h"

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

#include "rollout/memory.h"

namespace cohort::run {
namespace {

namespace fs = std::filesystem;

int64_t bytes_of(const fs::path& process, std::string_view label) {
  return 1024 * rollout::number_after(process / "status", label).value_or(0);
}

int64_t peak_bytes(const fs::path& process) { return bytes_of(process, "VmHWM:"); }

std::vector<fs::path> children_of(const fs::path& parent) {
  const int64_t id = rollout::number_after(parent / "status", "Pid:").value_or(-1);
  std::vector<fs::path> children;
  for (const fs::path& process : fs::directory_iterator("/proc")) {
    if (rollout::number_after(process / "status", "PPid:") == id) children.push_back(process);
  }
  return children;
}

std::string last_argument(const fs::path& process) {
  std::ifstream arguments(process / "cmdline");
  std::string last;
  for (std::string each; std::getline(arguments, each, '\0');) last = each;
  return last;
}

}  // namespace

ProcessMemory measure_processes() {
  ProcessMemory memory{peak_bytes("/proc/self")};
  for (const fs::path& text_worker : children_of("/proc/self")) {
    // A dataset is mapped from its files, whose pages the system takes back as it needs them.
    memory.text_worker += peak_bytes(text_worker) - bytes_of(text_worker, "RssFile:");
    for (const fs::path& child : children_of(text_worker)) {
      const std::string place = last_argument(child);
      if (place == "workers") {
        memory.reward_process = std::max(memory.reward_process, peak_bytes(child));
      } else if (place == "models" || place == "loss" || place == "tower") {
        memory.helpers += peak_bytes(child);
      }
    }
  }
  return memory;
}

}  // namespace cohort::run
