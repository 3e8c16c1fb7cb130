// The stand-in's memory.
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstring>
#include <map>
#include <mutex>
#include <utility>

#include "stand_in/stand_in.h"

namespace cohort::stand_in {
namespace {

constexpr char kPoison = -1;  // its bytes make NaN in every dtype

thread_local int inside_depth = 0;

/// One mapping, which can be touched only while some thread is Inside.
class Memory final : public c10::Allocator {
 public:
  static Memory& one() {
    static auto* const memory = new Memory;  // tensors may outlive main
    return *memory;
  }

  at::DataPtr allocate(size_t bytes) override {
    const Inside inside;
    const std::scoped_lock lock(mutex_);
    const size_t size = std::bit_ceil(std::max<size_t>(bytes, 512));
    TORCH_CHECK_WITH(OutOfMemoryError, allocated + static_cast<int64_t>(size) <= capacity(),
                     "The stand-in is out of memory.");
    const auto spare = (is_capturing() ? pool_spares_ : spares_).extract(size);
    char* block = spare ? spare.mapped() : base_ + std::exchange(used_, used_ + size);
    std::memset(block, kPoison, bytes);
    blocks_[block] = {size, is_capturing(), claims_made_};
    allocated += static_cast<int64_t>(size);
    return {block, block, [](void* freed) { one().release(static_cast<char*>(freed)); }, kDevice};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    const Inside inside;
    std::memcpy(to, from, bytes);
  }

  void change_visitors(int change) {
    const std::scoped_lock lock(mutex_);
    const bool was_open = visitors_ > 0;
    visitors_ += change;
    if (was_open != (visitors_ > 0))
      mprotect(base_, kSpace, was_open ? PROT_NONE : PROT_READ | PROT_WRITE);
  }

  void add_claim() {
    const std::scoped_lock lock(mutex_);
    ++claims_made_;
    ++claims_;
  }

  void remove_claim() {
    const std::scoped_lock lock(mutex_);
    if (--claims_ == 0) spares_.merge(retired_);
  }

  void check_retired() {
    const Inside inside;
    const std::scoped_lock lock(mutex_);
    for (const auto& [size, block] : retired_) {
      TORCH_CHECK(block[0] == kPoison && std::memcmp(block, block + 1, size - 1) == 0,
                  "A graph wrote to memory that was freed.");
    }
  }

  std::atomic<int64_t> allocated = 0;

 private:
  static constexpr size_t kSpace = size_t{4} << 30;

  // mprotect takes time for each page.
  Memory() { madvise(base_, kSpace, MADV_HUGEPAGE); }

  struct Block {
    size_t size;
    bool is_in_pool;        // which all graphs share, as CUDA's do
    int64_t claims_before;  // were made before it was allocated, and so cannot concern it
  };

  void release(char* block) {
    const Inside inside;
    const std::scoped_lock lock(mutex_);
    const auto [size, is_in_pool, claims_before] = blocks_.at(block);
    allocated -= static_cast<int64_t>(size);
    if (is_in_pool) {
      pool_spares_.emplace(size, block);
    } else if (claims_ > 0 && claims_before < claims_made_) {
      std::memset(block, kPoison, size);
      retired_.emplace(size, block);
    } else {
      spares_.emplace(size, block);
    }
  }

  std::mutex mutex_;
  char* base_ = static_cast<char*>(
      mmap(nullptr, kSpace, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  size_t used_ = 0;
  int visitors_ = 0;
  int64_t claims_ = 0;
  int64_t claims_made_ = 0;
  std::map<char*, Block> blocks_;
  std::multimap<size_t, char*> spares_;  // by size, as are the next two
  std::multimap<size_t, char*> pool_spares_;
  std::multimap<size_t, char*> retired_;
};

}  // namespace

c10::Allocator& allocator() { return Memory::one(); }
int64_t allocated() { return Memory::one().allocated; }

Inside::Inside() {
  if (inside_depth++ == 0) Memory::one().change_visitors(1);
}

Inside::~Inside() {
  if (--inside_depth == 0) Memory::one().change_visitors(-1);
}

bool is_inside() { return inside_depth > 0; }

GraphClaim::GraphClaim() { Memory::one().add_claim(); }
GraphClaim::~GraphClaim() { Memory::one().remove_claim(); }
void check_freed_memory() { Memory::one().check_retired(); }

}  // namespace cohort::stand_in
