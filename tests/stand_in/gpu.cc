#include "policy/gpu.h"

#include <cstdlib>
#include <fstream>

#include "stand_in/stand_in.h"

namespace cohort::stand_in {
namespace {

int64_t opened = -1;

/// A team of one, which goes backwards so that no kernel relies on the order.
struct Team {
  static void each(int64_t size, const auto& body) {
    while (size-- > 0) body(size);
  }
  static auto sum(int64_t size, const auto& term) {
    using Value = decltype(term(size));
    // Numbers are added in fp64, which is as near as a GPU's tree of sums comes.
    std::conditional_t<std::is_arithmetic_v<Value>, double, Value> total{};
    each(size, [&](int64_t i) { total = total + term(i); });
    return static_cast<Value>(total);
  }
  static float max(int64_t size, const auto& term) {
    float peak = -INFINITY;
    each(size, [&](int64_t i) { peak = std::fmax(peak, term(i)); });
    return peak;
  }
};

void report_waits() {
  const char* file = std::getenv("STAND_IN_WAITS");  // NOLINT(concurrency-mt-unsafe)
  if (file != nullptr) std::ofstream(file, std::ios::app) << waits() << '\n';
}

}  // namespace

int64_t setting(const char* name, int64_t otherwise) {
  const char* text = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
  return text != nullptr ? std::stoll(text) : otherwise;
}

int64_t capacity() {
  static const int64_t bytes = setting("STAND_IN_BYTES", 1 << 30);
  return bytes;
}

int64_t opened_gpu() { return opened; }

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
  if (std::exchange(stand_in::opened, index) < 0) std::atexit(stand_in::report_waits);
  return stand_in::kDevice;
}

void launch(const Kernel& kernel, int64_t rows, int64_t /*width*/) {
  const stand_in::Inside inside;
  std::visit(
      [&](const auto& arithmetic) {
        stand_in::Team::each(rows, [&](int64_t row) { arithmetic(stand_in::Team(), row); });
      },
      kernel);
}

/// A replay runs the work again, and so sees on the host what the capture saw.
std::function<void()> capture(const std::function<void()>& work) {
  return [work] {
    stand_in::set_capturing(true);
    try {
      work();
    } catch (...) {
      stand_in::set_capturing(false);
      throw;
    }
    stand_in::set_capturing(false);
  };
}

}  // namespace cohort::policy::gpu
