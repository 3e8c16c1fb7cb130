#include "null_driver/null_gpu.h"

#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <cstring>
#include <fstream>
#include <iostream>
#include <nlohmann/json.hpp>
#include <span>
#include <utility>

#include "base/environment.h"

namespace cohort::null_driver {
namespace {

constexpr size_t kAddressSpace = size_t{1} << 42;  // no address is used twice

thread_local cudaStream_t captured_stream = nullptr;
thread_local Graph* captured = nullptr;

}  // namespace

double setting(const char* name, double otherwise) {
  const std::string text = environment_variable(name);
  return text.empty() ? otherwise : std::stod(text);
}

void require(bool holds, const std::string& fault) {
  if (holds) return;
  std::cerr << "Null driver: " << fault << '\n';
  std::abort();
}

NullGpu& NullGpu::one() {
  static auto* const gpu = new NullGpu;  // LibTorch calls it before and after main
  return *gpu;
}

NullGpu::NullGpu()
    : addresses_(static_cast<char*>(mmap(nullptr, kAddressSpace, PROT_NONE,
                                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0))),
      total_bytes_(static_cast<size_t>(setting("NULL_DRIVER_GIB", 80) * 0x1p30)) {}

bool NullGpu::holds(const void* address) const {
  return address >= addresses_ && address < addresses_ + kAddressSpace;
}

size_t NullGpu::free_bytes() {
  const std::scoped_lock lock(mutex_);
  return total_bytes_ - used_bytes_;
}

void* NullGpu::allocate(int index, size_t bytes) {
  constexpr size_t kAlignment = 2 << 20;
  const std::scoped_lock lock(mutex_);
  require(allocations_ == 0 || index == index_, "one process has memory on two GPUs");
  index_ = index;
  if (bytes > free_bytes()) return nullptr;
  void* block = addresses_ + next_address_;
  next_address_ += ((bytes / kAlignment) + 2) * kAlignment;
  require(next_address_ <= kAddressSpace, "it has run out of addresses");
  blocks_[block] = bytes;
  used_bytes_ += bytes;
  peak_bytes_ = std::max(peak_bytes_, used_bytes_);
  ++allocations_;
  return block;
}

void NullGpu::free(void* block) {
  require(captured == nullptr, "cudaFree in a capture");
  const std::scoped_lock lock(mutex_);
  if (const auto found = blocks_.extract(block)) used_bytes_ -= found.mapped();
}

void NullGpu::name_kernel(const void* kernel, const char* name) {
  const std::scoped_lock lock(mutex_);
  kernel_names_[kernel] = name;
}

void NullGpu::launch(const void* kernel, dim3 grid, dim3 block, size_t shared_bytes,
                     cudaStream_t stream) {
  const std::scoped_lock lock(mutex_);
  const std::string name = kernel_names_.at(kernel);
  cudaDeviceProp limits;
  cudaGetDeviceProperties(&limits, index_);
  const auto within = [](int64_t size, int64_t most) { return size >= 1 && size <= most; };
  require(within(grid.x, limits.maxGridSize[0]) && within(grid.y, limits.maxGridSize[1]) &&
              within(grid.z, limits.maxGridSize[2]) &&
              within(int64_t{block.x} * block.y * block.z, limits.maxThreadsPerBlock) &&
              shared_bytes <= limits.sharedMemPerBlockOptin,
          "a bad launch of " + name);
  launch(name, stream);
}

void NullGpu::launch(const std::string& name, cudaStream_t stream) {
  if (captured != nullptr) {
    require(stream == captured_stream, name + " is outside the stream that is being captured");
    captured->push_back(name);
    return;
  }
  const std::scoped_lock lock(mutex_);
  ++launches_;
  has_just_sampled_ = name.find("6Sample") != std::string::npos;  // as it is mangled
}

void NullGpu::copy(void* to, const void* from, size_t bytes, cudaStream_t stream) {
  require(captured == nullptr || (holds(to) && holds(from)), "a copy with the host in a capture");
  const std::scoped_lock lock(mutex_);
  if (!holds(to)) {
    bytes_to_host_ += bytes;
    std::memset(to, 0, bytes);
    using Token = std::array<double, 3>;  // Sample::Result, which begins with the id
    for (Token& token :
         std::span(static_cast<Token*>(to), has_just_sampled_ ? bytes / sizeof(Token) : 0))
      token[0] = std::uniform_int_distribution(2, 5)(random_);
  }
  launch("copy", stream);
}

void NullGpu::wait(const std::string& call) {
  require(captured == nullptr, call + " in a capture");
  log("wait");
}

void NullGpu::begin_capture(cudaStream_t stream) {
  require(stream != nullptr, "a capture of the default stream");
  captured_stream = stream;
  captured = new Graph;
}

Graph* NullGpu::capture_on(cudaStream_t stream) {
  return stream == captured_stream ? captured : nullptr;
}

Graph* NullGpu::end_capture() {
  log("capture", *captured);
  return std::exchange(captured, nullptr);
}

void NullGpu::replay() { log("replay"); }

void NullGpu::log(const char* event, const Graph& graph) {
  const std::string file = environment_variable("NULL_DRIVER_LOG");
  if (file.empty()) return;
  const std::scoped_lock lock(mutex_);
  const nlohmann::json line = {{"event", event},
                               {"process", getpid()},
                               {"gpu", index_},
                               {"graph", graph},
                               {"launches", launches_},
                               {"allocations", allocations_},
                               {"bytes_to_host", bytes_to_host_},
                               {"used_bytes", used_bytes_},
                               {"peak_bytes", peak_bytes_}};
  std::ofstream(file, std::ios::app) << line.dump() + '\n';  // in one write, as processes share it
}

}  // namespace cohort::null_driver
