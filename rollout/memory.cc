#include "rollout/memory.h"

#include <malloc.h>
#include <sys/resource.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <limits>
#include <memory>
#include <string>

#include "policy/gpu.h"

namespace cohort::rollout {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kUnlimited = std::numeric_limits<int64_t>::max() / 2048;

/// Each line of /proc/self/cgroup is ID:CONTROLLERS:GROUP, with no controllers in version 2.
int64_t free_in_cgroups(const fs::path& root) {
  int64_t least = kUnlimited;
  std::ifstream memberships(root / "proc/self/cgroup");
  for (std::string line; std::getline(memberships, line);) {
    const bool is_v2 = line.starts_with("0::");
    if (!is_v2 && line.find(":memory:") == std::string::npos) continue;
    // A limit holds for all groups below it, as a Slurm job's does for its tasks.
    fs::path group = root / "sys/fs/cgroup" / (is_v2 ? "" : "memory");
    for (const fs::path& name : fs::path("." + line.substr(line.find(":/") + 1))) {
      group /= name;
      const auto limit = number_after(group / (is_v2 ? "memory.max" : "memory.limit_in_bytes"), "");
      const auto used = number_after(group / "memory.stat", is_v2 ? "anon" : "total_rss");
      least = std::min(least, limit.value_or(kUnlimited) - used.value_or(0));
    }
  }
  return least;
}

int64_t free_in_rlimit(const fs::path& root, int resource, std::string_view usage) {
  rlimit limit{};
  getrlimit(resource, &limit);
  return static_cast<int64_t>(std::min<rlim_t>(limit.rlim_cur, kUnlimited)) -
         (1024 * number_after(root / "proc/self/status", usage).value_or(0));
}

/// The heap keeps what earlier steps freed, which the system counts as used. mallinfo2() would need
/// a newer glibc than the wheel does.
int64_t free_in_heap() {
  char* text = nullptr;
  size_t size = 0;
  FILE* stream = open_memstream(&text, &size);
  if (stream == nullptr) throw std::bad_alloc();
  malloc_info(0, stream);
  std::ignore = std::fclose(stream);
  const std::unique_ptr<char, decltype(&std::free)> owner(text, std::free);
  const std::string report(text, size);
  const size_t total = report.rfind(R"(<total type="rest")");  // of all arenas
  return std::stoll(report.substr(report.find_first_of("0123456789", report.find("size=", total))));
}

}  // namespace

std::optional<int64_t> number_after(const fs::path& path, std::string_view label) {
  std::ifstream file(path);
  for (std::string word; !label.empty() && file >> word && word != label;) {
  }
  int64_t number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

int64_t free_host_memory(const fs::path& root) {
  const int64_t machine = number_after(root / "proc/meminfo", "MemAvailable:").value_or(kUnlimited);
  return std::min({1024 * machine, free_in_cgroups(root),
                   free_in_rlimit(root, RLIMIT_AS, "VmSize:"),
                   free_in_rlimit(root, RLIMIT_DATA, "VmData:")});
}

int64_t free_memory(c10::Device device) {
  if (!device.is_cpu()) return policy::gpu::free_memory();
  return free_host_memory() + free_in_heap();
}

}  // namespace cohort::rollout
