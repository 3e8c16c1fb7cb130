#include "policy/ops/host_sampling.h"

#include <ATen/Parallel.h>

#include <algorithm>
#include <cmath>
#include <numeric>

namespace cohort::policy {
namespace {

double sum(std::span<const float> weights) {
  double total = 0;
#pragma omp simd reduction(+ : total)
  for (size_t i = 0; i < weights.size(); ++i) total += weights[i];  // NOLINT(*-loop-convert)
  return total;
}

/// Returns the index at which the running sum passes the fraction `u` of the total. It never
/// returns one whose weight is 0, even when rounding leaves some of `u` over.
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
std::vector<int32_t> apply_filters(std::span<const float> probs, const SamplingFilters& filters) {
  const auto likelier = [&](int32_t a, int32_t b) {
    return probs[a] != probs[b] ? probs[a] > probs[b] : a < b;
  };
  std::vector<int32_t> ids(probs.size());
  std::iota(ids.begin(), ids.end(), 0);
  if (filters.top_k > 0 && filters.top_k < std::ssize(ids)) {
    std::ranges::nth_element(ids, ids.begin() + filters.top_k, likelier);
    ids.resize(filters.top_k);
  }
  double mass = 0;
  for (const int32_t id : ids) mass += probs[id];

  // Drop unlikely tokens before sorting. The first bound is min-p. Tokens below the second hold
  // less than 1 − top_p of the mass between them, so none of them is in the nucleus.
  const double peak = std::ranges::max(probs);
  const double floor =
      std::max(filters.min_p * peak, (1 - filters.top_p) * mass / static_cast<double>(ids.size()));
  std::erase_if(ids, [&](int32_t id) { return probs[id] < std::min(floor, peak); });
  std::ranges::sort(ids, likelier);
  size_t kept = 0;
  for (double covered = 0; kept < ids.size() && covered < filters.top_p * mass; ++kept) {
    covered += probs[ids[kept]];
  }
  ids.resize(kept);
  return ids;
}

/// Returns weights in proportion to the probabilities at `ratio` times the temperature. At 0, only
/// the first of the likeliest tokens has any weight.
std::vector<float> temper(std::span<const float> logprobs, double ratio) {
  const auto peak = std::ranges::max_element(logprobs);
  std::vector<float> weights(logprobs.size());
  weights[peak - logprobs.begin()] = 1;
  for (size_t id = 0; id < weights.size() && ratio > 0; ++id) {
    weights[id] = static_cast<float>(std::exp((logprobs[id] - *peak) / ratio));
  }
  return weights;
}

SampledToken sample_one(const Distribution& next, const SampleRequest& request,
                        const SamplingFilters& filters) {
  const float entropy = next.entropy.const_data_ptr<float>()[request.row];
  if (!std::isfinite(entropy)) return {.entropy = entropy};
  const int64_t vocab_size = next.probs.size(1);
  const int64_t first = request.row * vocab_size;
  const std::span probs(next.probs.const_data_ptr<float>() + first, vocab_size);
  const std::span logprobs(next.logprobs.const_data_ptr<float>() + first, vocab_size);
  const int32_t id =
      request.temperature_ratio == 1
          ? sample_token(probs, filters, request.quantile)
          : sample_token(temper(logprobs, request.temperature_ratio), filters, request.quantile);
  return {id, logprobs[id], entropy};
}

}  // namespace

int32_t sample_token(std::span<const float> probs, const SamplingFilters& filters, double u) {
  if (filters.top_k == 0 && filters.top_p == 1 && filters.min_p == 0) {
    return static_cast<int32_t>(quantile(probs, u));
  }
  const std::vector<int32_t> ids = apply_filters(probs, filters);
  std::vector<float> weights(ids.size());
  std::ranges::transform(ids, weights.begin(), [&](int32_t id) { return probs[id]; });
  return ids[quantile(weights, u)];
}

std::vector<SampledToken> sample_on_host(const Distribution& next,
                                         std::span<const SampleRequest> requests,
                                         const SamplingFilters& filters) {
  std::vector<SampledToken> tokens(requests.size());
  at::parallel_for(0, std::ssize(tokens), 1, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) tokens[i] = sample_one(next, requests[i], filters);
  });
  return tokens;
}

}  // namespace cohort::policy
