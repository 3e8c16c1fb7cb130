#include "policy/ops/cpu/parallel.h"

#include <ATen/Parallel.h>

#include <algorithm>
#include <atomic>

namespace cohort::policy::cpu {

void parallel(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& body) {
  std::atomic<int64_t> next = 0;
  at::parallel_for(0, ceil_div(count, grain), 1, [&](int64_t /*first*/, int64_t /*last*/) {
    for (int64_t begin = next.fetch_add(grain); begin < count; begin = next.fetch_add(grain)) {
      body(begin, std::min(count, begin + grain));
    }
  });
}

int thread_count() { return at::get_num_threads(); }

}  // namespace cohort::policy::cpu
