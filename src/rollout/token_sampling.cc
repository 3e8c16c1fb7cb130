#include "rollout/token_sampling.h"

#include <ATen/core/PhiloxRNGEngine.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

namespace cohort::rollout {
namespace {

double sum(std::span<const float> weights) {
  double total = 0;
#pragma omp simd reduction(+ : total)
  for (size_t i = 0; i < weights.size(); ++i) total += weights[i];  // NOLINT(*-loop-convert)
  return total;
}

/// Never returns an index whose weight is 0, even when rounding leaves some of `u` over.
size_t quantile(std::span<const float> weights, double u) {
  double left = u * sum(weights);
  size_t last = 0;
  for (size_t index = 0; index < weights.size() && left >= 0; ++index) {
    left -= weights[index];
    if (weights[index] > 0) last = index;
  }
  return last;
}

/// Returns the tokens that survive, likeliest first.
std::vector<int32_t> truncate(std::span<const float> probs, const Truncation& truncation) {
  const auto likelier = [&](int32_t a, int32_t b) {
    return probs[a] != probs[b] ? probs[a] > probs[b] : a < b;
  };
  std::vector<int32_t> ids(probs.size());
  std::iota(ids.begin(), ids.end(), 0);
  if (truncation.top_k > 0 && truncation.top_k < std::ssize(ids)) {
    std::ranges::nth_element(ids, ids.begin() + truncation.top_k, likelier);
    ids.resize(truncation.top_k);
  }
  double mass = 0;
  for (const int32_t id : ids) mass += probs[id];

  // Tokens below the second bound cannot reach the nucleus together, which saves sorting them.
  const double peak = std::ranges::max(probs);
  const double floor = std::max(truncation.min_p * peak,
                                (1 - truncation.top_p) * mass / static_cast<double>(ids.size()));
  std::erase_if(ids, [&](int32_t id) { return probs[id] < std::min(floor, peak); });
  std::ranges::sort(ids, likelier);
  size_t kept = 0;
  for (double covered = 0; kept < ids.size() && covered < truncation.top_p * mass; ++kept) {
    covered += probs[ids[kept]];
  }
  ids.resize(kept);
  return ids;
}

}  // namespace

double uniform(uint64_t seed, const TokenKey& key) {
  at::Philox4_32 bits(seed, key.group, (static_cast<uint64_t>(key.member) << 32) | key.position);
  const uint64_t high = bits();
  return static_cast<double>(((high << 32) | bits()) >> 11) * 0x1p-53;
}

std::vector<float> temper(std::span<const float> logprobs, double factor) {
  const auto peak = std::ranges::max_element(logprobs);
  std::vector<float> weights(logprobs.size());
  weights[peak - logprobs.begin()] = 1;
  for (size_t id = 0; id < weights.size() && factor > 0; ++id) {
    weights[id] = static_cast<float>(std::exp((logprobs[id] - *peak) / factor));
  }
  return weights;
}

int32_t draw_token(std::span<const float> probs, const Truncation& truncation, double u) {
  if (truncation.top_k == 0 && truncation.top_p == 1 && truncation.min_p == 0) {
    return static_cast<int32_t>(quantile(probs, u));
  }
  const std::vector<int32_t> ids = truncate(probs, truncation);
  std::vector<float> weights(ids.size());
  std::ranges::transform(ids, weights.begin(), [&](int32_t id) { return probs[id]; });
  return ids[quantile(weights, u)];
}

}  // namespace cohort::rollout
