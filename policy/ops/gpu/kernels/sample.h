#pragma once

#include <cmath>
#include <cstdint>

#include "policy/ops/gpu/kernels/rows.h"

namespace cohort::policy::gpu {

/// The bins of a team's histogram.
constexpr int kBinBits = 10;
constexpr uint32_t kBins = 1U << kBinBits;

using Amount = unsigned long long;  // the type that CUDA's atomicAdd takes

/// What one element adds to a histogram.
struct Tally {
  uint32_t bin;
  Amount amount;
};

/// Samples one token for each request, with a team of threads and without sorting the vocabulary.
///
/// A token's weight is its probability relative to the likeliest token's, so it lies in [0, 1].
/// Each sampling filter is then a cutoff on the weight. Min-p is one already. For top-k and top-p,
/// a radix search finds the highest cutoff that still keeps k tokens, or top_p of the mass that
/// top-k left, in three passes over the vocabulary. Tokens that tie at the cutoff all stay.
///
/// The token is then found by inverting the cumulative distribution, in order of token id: a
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
      cutoff = highest_cutoff(
          team, [&](int64_t id) { return weight(id, 0); },
          [](float value) -> Amount { return value > 0 ? 1 : 0; },
          [&](double /*total*/) { return static_cast<double>(top_k); });
    }
    if (top_p < 1) {
      // Fixed point, so that the order of the additions does not matter.
      cutoff = highest_cutoff(
          team, [&](int64_t id) { return weight(id, cutoff); },
          [](float value) { return static_cast<Amount>(value * 0x1p40F); },
          [&](double total) { return top_p * total; });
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

  /// Returns the highest cutoff, or 0, at which the amounts of the tokens that stay add up to
  /// needed(the amounts of all).
  ///
  /// Floats from 0 to 2 are ordered as their 30 bits are. Each pass makes a histogram over the next
  /// 10 bits, of the weights that share the bits decided so far. A binary search among the bins
  /// then decides those 10.
  template <typename Team, typename WeightOf, typename AmountOf, typename Needed>
  [[nodiscard]] C10_HOST_DEVICE float highest_cutoff(const Team& team, const WeightOf& weight_of,
                                                     const AmountOf& amount_of,
                                                     const Needed& needed) const {
    uint32_t bits = 0;
    double target = 0;
    for (int shift = 2 * kBinBits; shift >= 0; shift -= kBinBits) {
      const Amount* bins = team.histogram(vocab_size, [&](int64_t id) {
        const float value = weight_of(id);
        const uint32_t bin = (same_bits<uint32_t>(value) ^ bits) >> shift;
        return bin < kBins ? Tally{bin, amount_of(value)} : Tally{0, 0};
      });
      const auto sum_from = [&](uint32_t bin) {
        return static_cast<double>(team.sum(kBins - bin, [&](int64_t i) { return bins[bin + i]; }));
      };
      if (shift == 2 * kBinBits) target = needed(sum_from(0));
      uint32_t bin = 0;
      for (uint32_t bit = kBins / 2; bit != 0; bit /= 2) {
        if (sum_from(bin | bit) >= target) bin |= bit;
      }
      bits |= bin << shift;
      target -= sum_from(bin + 1);  // those tokens stay
    }
    return same_bits<float>(bits);
  }
};

}  // namespace cohort::policy::gpu
