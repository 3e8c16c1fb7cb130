#pragma once

#include <array>
#include <cmath>

#include "policy/ops/gpu/kernels.h"

namespace cohort::stand_in {

/// A team of one, which goes backwards so that no kernel relies on the order.
struct Team {
  void each(int64_t size, const auto& body) const {
    visits += size;
    while (size-- > 0) body(size);
  }
  auto sum(int64_t size, const auto& term) const {
    using Value = decltype(term(size));
    // Floats are added in fp64, which is as near as a GPU's tree of sums comes.
    std::conditional_t<std::is_floating_point_v<Value>, double, Value> total{};
    each(size, [&](int64_t i) { total = total + term(i); });
    return static_cast<Value>(total);
  }
  float max(int64_t size, const auto& term) const {
    float peak = -INFINITY;
    each(size, [&](int64_t i) { peak = std::fmax(peak, term(i)); });
    return peak;
  }
  const policy::gpu::Amount* histogram(int64_t size, const auto& term) const {
    bins.fill(0);
    each(size, [&](int64_t i) {
      const auto [bin, amount] = term(i);
      bins.at(bin) += amount;
    });
    return bins.data();
  }

  mutable int64_t visits = 0;  // of elements, in all operations so far
  mutable std::array<policy::gpu::Amount, policy::gpu::kBins> bins{};
};

}  // namespace cohort::stand_in
