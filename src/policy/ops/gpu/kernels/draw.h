#pragma once

#include <cmath>
#include <cstdint>

#include "policy/ops/gpu/kernels/rows.h"

namespace cohort::policy::gpu {

/// One row is one token to draw. It needs no sort: top-k and top-p each find the lowest weight that
/// they keep, so tokens that tie at that weight all stay.
struct Draw {
  struct Request {
    double output;  // the row of the distribution
    double quantile;
    double factor;  // of the temperature; 0 takes the first of the likeliest
  };
  struct Result {
    double id;
    double logprob;
    double entropy;
  };

  const float* logprobs;
  int64_t stride;
  int64_t vocab_size;
  const float* entropy;
  int64_t top_k;
  double top_p;
  float min_p;
  const Request* requests;
  Result* results;

  template <typename Team>
  C10_HOST_DEVICE void operator()(const Team& team, int64_t row) const {
    const Request request = requests[row];
    const auto output = static_cast<int64_t>(request.output);
    const float* line = logprobs + (output * stride);
    const float peak = team.max(vocab_size, [&](int64_t id) { return line[id]; });
    const float sharpness = request.factor > 0 ? static_cast<float>(1 / request.factor) : INFINITY;
    const auto weight = [&](int64_t id, float least) {
      const float value = line[id] == peak ? 1 : expf((line[id] - peak) * sharpness);
      return value >= least ? value : 0;
    };
    const auto mass = [&](int64_t first, int64_t size, float least) {
      return team.sum(size, [&](int64_t i) -> double { return weight(first + i, least); });
    };

    float least = 0;
    if (top_k > 0 && top_k < vocab_size) {
      least = highest([&](float bound) {
        return team.sum(vocab_size, [&](int64_t id) { return weight(id, bound) > 0 ? 1 : 0; }) >=
               top_k;
      });
    }
    if (top_p < 1) {
      const auto above = [&](float bound) {  // in fp32, since it is summed 30 times
        return team.sum(vocab_size, [&](int64_t id) { return weight(id, bound); });
      };
      const double nucleus = top_p * above(least);
      least = highest([&](float bound) { return above(bound) >= nucleus; });
    }
    least = fmaxf(least, min_p);

    // Halves the range until one token is left, and never turns to a half that has no weight.
    int64_t id = 0;
    double rest = request.factor > 0 ? request.quantile * mass(0, vocab_size, least) : 0;
    for (int64_t size = vocab_size; size > 1;) {
      const int64_t half = size / 2;
      const double lower = mass(id, half, least);
      if (rest < lower || mass(id + half, size - half, least) == 0) {
        size = half;
      } else {
        rest -= lower;
        id += half;
        size -= half;
      }
    }
    team.each(
        1, [&](int64_t) { results[row] = {static_cast<double>(id), line[id], entropy[output]}; });
  }

  /// The highest float below 2 for which `holds`, or 0. Such floats are ordered as their bits are.
  template <typename Holds>
  C10_HOST_DEVICE static float highest(const Holds& holds) {
    uint32_t bits = 0;
    for (uint32_t bit = 1U << 29; bit != 0; bit /= 2) {
      if (holds(same_bits<float>(bits | bit))) bits |= bit;
    }
    return same_bits<float>(bits);
  }
};

}  // namespace cohort::policy::gpu
