#include "rollout/draws.h"

#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>

#include <cmath>

#include "policy/gpu.h"
#include "policy/ops/gpu/operands.h"
#include "policy/upload.h"
#include "rollout/token_sampling.h"

namespace cohort::rollout {
namespace {

using policy::gpu::Draw;

Draw::Result draw_on_cpu(const policy::Distribution& next, const Draw::Request& request,
                         const Truncation& truncation) {
  const auto output = static_cast<int64_t>(request.output);
  const float entropy = next.entropy.const_data_ptr<float>()[output];
  if (!std::isfinite(entropy)) return {.entropy = entropy};
  const int64_t vocab_size = next.probs.size(1);
  const std::span probs(next.probs.const_data_ptr<float>() + (output * vocab_size), vocab_size);
  const std::span logprobs(next.logprobs.const_data_ptr<float>() + (output * vocab_size),
                           vocab_size);
  const int32_t id = request.factor == 1 ? draw_token(probs, truncation, request.quantile)
                                         : draw_token(temper(logprobs, request.factor), truncation,
                                                      request.quantile);
  return {static_cast<double>(id), logprobs[id], entropy};
}

at::Tensor draw_on_gpu(const policy::Distribution& next, const at::Tensor& host_requests,
                       const Truncation& truncation) {
  using policy::gpu::pointer_to;
  const at::Tensor requests = policy::upload(host_requests, next.logprobs.device());
  const at::Tensor results = requests.new_empty(requests.sizes());
  const Draw kernel{.logprobs = next.logprobs.const_data_ptr<float>(),
                    .stride = next.logprobs.stride(0),
                    .vocab_size = next.logprobs.size(1),
                    .entropy = pointer_to<float>(next.entropy),
                    .top_k = truncation.top_k,
                    .top_p = truncation.top_p,
                    .min_p = static_cast<float>(truncation.min_p),
                    .requests = reinterpret_cast<Draw::Request*>(pointer_to<double>(requests)),
                    .results = reinterpret_cast<Draw::Result*>(pointer_to<double>(results))};
  policy::gpu::launch(kernel, requests.size(0), kernel.vocab_size);
  return results.cpu();
}

Token token_of(const Draw::Result& result) {
  return {static_cast<int32_t>(result.id), static_cast<float>(result.logprob),
          static_cast<float>(result.entropy)};
}

}  // namespace

std::vector<Token> draw_tokens(const policy::Distribution& next, std::span<const Plan::Draw> draws,
                               const Options& options, uint64_t seed) {
  const at::Tensor table = at::empty({std::ssize(draws), 3}, at::kDouble);
  auto* requests = static_cast<Draw::Request*>(table.data_ptr());
  std::ranges::transform(draws, requests, [&](const Plan::Draw& draw) {
    const bool is_eval = draw.key.group < 0;
    return Draw::Request{static_cast<double>(draw.output), uniform(seed, draw.key),
                         is_eval ? options.eval_temperature / options.temperature : 1};
  });

  std::vector<Token> tokens(draws.size());
  if (next.logprobs.is_cpu()) {
    at::parallel_for(0, std::ssize(tokens), 1, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i)
        tokens[i] = token_of(draw_on_cpu(next, requests[i], options.truncation));
    });
  } else {
    const at::Tensor results = draw_on_gpu(next, table, options.truncation);
    std::ranges::transform(std::span(static_cast<Draw::Result*>(results.data_ptr()), draws.size()),
                           tokens.begin(), token_of);
  }
  return tokens;
}

}  // namespace cohort::rollout
