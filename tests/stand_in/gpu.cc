#include "policy/gpu.h"

#include <fmt/format.h>
#include <unistd.h>
#include <fstream>

#include "base/environment.h"
#include "stand_in/stand_in.h"
#include "stand_in/team.h"

namespace cohort::stand_in {
namespace {

int64_t opened = -1;

}  // namespace

int64_t setting(const char* name, int64_t otherwise) {
  const std::string text = environment_variable(name);
  return text.empty() ? otherwise : std::stoll(text);
}

int64_t capacity() {
  static const int64_t bytes = setting("STAND_IN_BYTES", 1 << 30);
  return bytes;
}

int64_t opened_gpu() { return opened; }

void report_counts() {
  const std::string file = environment_variable("STAND_IN_COUNTS");
  if (file.empty()) return;
  std::ofstream(file, std::ios::app) << fmt::format(
      R"({{"process": {}, "gpu": {}, "waits": {}, "bytes_to_host": {}, "captures": {}}}{})",
      getpid(), opened, counts.waits.load(), counts.bytes_to_host.load(), counts.captures.load(),
      '\n');
}

}  // namespace cohort::stand_in

namespace cohort::policy::gpu {

std::string toolkit() { return "A stand-in for CUDA"; }
int64_t count() { return stand_in::setting("STAND_IN_GPUS", 1); }
int64_t free_memory() { return stand_in::capacity() - stand_in::allocated(); }

void release_memory() {}

Properties properties(int64_t index) {
  return {"Stand-in", std::to_string(index),
          static_cast<int>(stand_in::setting("STAND_IN_CAPABILITY", 90)), stand_in::capacity()};
}

c10::Device open(int64_t index) {
  stand_in::opened = index;
  return stand_in::kDevice;
}

void launch(const Kernel& kernel, int64_t rows, int64_t /*width*/) {
  stand_in::run_kernel([=] {
    const stand_in::Team team;
    std::visit(
        [&](const auto& arithmetic) {
          team.each(rows, [&](int64_t row) { arithmetic(team, row); });
        },
        kernel);
  });
}

}  // namespace cohort::policy::gpu
