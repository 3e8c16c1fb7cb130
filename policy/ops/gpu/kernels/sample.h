#pragma once

#include <cmath>
#include <cstdint>

#include "policy/ops/gpu/kernels/rows.h"

namespace cohort::policy::gpu {

/// Samples one token for each request, with a team of threads and without sorting the vocabulary.
///
/// A token's weight is its probability relative to the likeliest token's, so it lies in [0, 1].
/// Each sampling filter is then a cutoff on the weight. Min-p is one already. For top-k and top-p,
/// a binary search finds the highest cutoff that still keeps k tokens, or top_p of the mass that
/// top-k left. Each probe is one parallel sum over the vocabulary. Tokens that tie at the cutoff
/// all stay.
///
/// The token is then found by inverting the cumulative distribution, in order of token id: a second
/// binary search sums the lower half of a range of ids, and goes on in the half that holds the
/// request's quantile.
struct Sample {
  struct Request {
    double output;             // the row of the distribution
    double quantile;           // the random number, in [0, 1)
    double temperature_ratio;  // multiplies the distribution's temperature; 0 is greedy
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
    const float inverse_temperature = request.temperature_ratio > 0
                                          ? static_cast<float>(1 / request.temperature_ratio)
                                          : INFINITY;
    const auto weight = [&](int64_t id, float cutoff) {
      const float value = line[id] == peak ? 1 : expf((line[id] - peak) * inverse_temperature);
      return value >= cutoff ? value : 0;
    };
    const auto mass = [&](int64_t first, int64_t size, float cutoff) {
      return team.sum(size, [&](int64_t i) -> double { return weight(first + i, cutoff); });
    };

    float cutoff = 0;
    if (top_k > 0 && top_k < vocab_size) {
      cutoff = highest_where([&](float bound) {
        return team.sum(vocab_size, [&](int64_t id) { return weight(id, bound) > 0 ? 1 : 0; }) >=
               top_k;
      });
    }
    if (top_p < 1) {
      const auto above = [&](float bound) {  // in fp32, since it is summed 30 times
        return team.sum(vocab_size, [&](int64_t id) { return weight(id, bound); });
      };
      const double nucleus = top_p * above(cutoff);
      cutoff = highest_where([&](float bound) { return above(bound) >= nucleus; });
    }
    cutoff = fmaxf(cutoff, min_p);

    // Halves the range until one token is left, and never turns to a half that has no weight.
    int64_t id = 0;
    double rest =
        request.temperature_ratio > 0 ? request.quantile * mass(0, vocab_size, cutoff) : 0;
    for (int64_t size = vocab_size; size > 1;) {
      const int64_t half = size / 2;
      const double lower = mass(id, half, cutoff);
      if (rest < lower || mass(id + half, size - half, cutoff) == 0) {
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

  /// Returns the highest float below 2 for which `holds` is true, or 0. Non-negative floats are
  /// ordered as their bits are, so it decides the 30 bits one at a time from the top.
  template <typename Holds>
  C10_HOST_DEVICE static float highest_where(const Holds& holds) {
    uint32_t bits = 0;
    for (uint32_t bit = 1U << 29; bit != 0; bit /= 2) {
      if (holds(same_bits<float>(bits | bit))) bits |= bit;
    }
    return same_bits<float>(bits);
  }
};

}  // namespace cohort::policy::gpu
