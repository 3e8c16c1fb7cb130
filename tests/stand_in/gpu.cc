#include "policy/gpu.h"

#include <c10/util/Type.h>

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

int capability() { return static_cast<int>(setting("STAND_IN_CAPABILITY", 90)); }

bool has_fault(std::string_view name) { return environment_variable("STAND_IN_FAULT") == name; }

}  // namespace cohort::stand_in

namespace cohort::policy::gpu {

std::string toolkit() { return "A stand-in for CUDA"; }
int64_t count() { return stand_in::setting("STAND_IN_GPUS", 1); }
int64_t free_memory() { return stand_in::capacity() - stand_in::allocated(); }

void release_memory() {}

Properties properties(int64_t index) {
  return {"Stand-in", std::to_string(index), stand_in::capability(), stand_in::capacity()};
}

c10::Device open(int64_t index) {
  stand_in::opened = index;
  return stand_in::kDevice;
}

void launch(const Kernel& kernel, int64_t rows, int64_t /*width*/) {
  stand_in::run_kernel([=] {
    const stand_in::Team team;
    std::visit(
        [&]<typename Arithmetic>(const Arithmetic& arithmetic) {
          const std::string_view name = c10::demangle_type<Arithmetic>();
          const int64_t skipped = stand_in::has_fault(name.substr(name.rfind(':') + 1)) ? 1 : 0;
          team.each(rows - skipped, [&](int64_t row) { arithmetic(team, skipped + row); });
        },
        kernel);
  });
}

}  // namespace cohort::policy::gpu
