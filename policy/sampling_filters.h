#pragma once

#include <cstdint>

namespace cohort::policy {

/// Top-k, top-p and min-p. They change which token is sampled, but not its recorded log-prob.
struct SamplingFilters {
  int64_t top_k = 0;  // 0 keeps all tokens
  double top_p = 1;
  double min_p = 0;
};

}  // namespace cohort::policy
