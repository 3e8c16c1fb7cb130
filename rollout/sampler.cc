#include "rollout/sampler.h"

#include <ATen/core/grad_mode.h>

#include <fmt/format.h>
#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "base/stopwatch.h"
#include "policy/non_finite_weights.h"
#include "rollout/memory.h"
#include "rollout/token_sampling.h"

namespace cohort::rollout {

Sampler::Sampler(policy::Decoder decoder, const Options& options, comm::TokenIds eos_ids,
                 uint64_t seed)
    : decoder_(std::move(decoder)),
      options_(options),
      seed_(seed),
      layouts_(policy::unit_layouts(decoder_.config())),
      units_(layouts_.size()),
      versions_(layouts_.size(), -1),
      scheduler_(options, std::move(eos_ids)) {}

void Sampler::load(int64_t version, size_t unit, std::span<const at::Tensor> buffers) {
  const policy::UnitLayout& layout = layouts_.at(unit);
  if (buffers.size() != layout.size()) throw std::runtime_error("The weights fit another model.");
  const policy::Ops& ops = decoder_.ops();
  for (size_t i = 0; i < layout.size(); ++i) {
    if (!buffers[i].defined()) continue;
    units_[unit].bind(layout[i], buffers[i].to(layout[i].dtype(ops.precision())));
    units_[unit].pack(layout[i], ops);
  }
  versions_[unit] = version;
  cache_is_stale_ = true;
}

int64_t Sampler::loaded_version() const {
  const auto [oldest, newest] = std::ranges::minmax(versions_);
  if (oldest < 0 || oldest != newest) {
    throw std::logic_error("The sampler holds only a part of a version of the weights.");
  }
  return newest;
}

void Sampler::add(const comm::Sample& request) {
  if (loaded_version() != request.version) {
    throw std::logic_error(
        fmt::format("The sampler does not hold version {} of the weights.", request.version));
  }
  for (const comm::Prompt& prompt : request.prompts) scheduler_.add(prompt);
  fit_cache();
}

void Sampler::fit_cache() {
  const auto [wanted, needed] = scheduler_.demand();
  const policy::ModelConfig& model = decoder_.config();
  const auto slot_bytes = static_cast<double>(2 * model.layers * model.kv_heads * model.head_dim *
                                              at::elementSize(decoder_.ops().dtype()));
  const int64_t held = scheduler_.slots();
  const auto budget = static_cast<int64_t>(
      options_.memory_fraction *
      ((static_cast<double>(free_memory(decoder_.ops().device())) / slot_bytes) +
       static_cast<double>(held)));
  const int64_t slots = std::min({wanted, budget, int64_t{std::numeric_limits<int32_t>::max()}});
  // A new cache must be refilled, which is not worth it for a quarter more room or less.
  if (held >= needed && slots <= held + (held / 4)) return;
  if (slots < needed) {
    throw std::runtime_error(
        fmt::format("The KV cache has room for {} tokens, but one sequence needs {}. Raise "
                    "rollout.memory_fraction, or give the run more memory. A lower "
                    "data.max_prompt_tokens or rollout.max_completion_length needs a new run, "
                    "which can start from an export of this one.",
                    slots, needed));
  }
  cache_.assign(model.layers, {});
  for (auto& layer : cache_)
    layer = decoder_.ops().make_cache(slots, model.kv_heads, model.head_dim);
  scheduler_.grow_cache(static_cast<int32_t>(slots));
  cache_is_stale_ = true;
}

std::vector<comm::Group> Sampler::run_pass() {
  const at::NoGradGuard no_grad;
  Stopwatch stopwatch;
  if (std::exchange(cache_is_stale_, false)) {
    graphs_.clear();
    refill_ = scheduler_.plan_refill();
  }
  if (!refill_.empty()) {
    std::ignore = forward(batch_of(refill_.front()));
    refill_.pop_front();
    seconds_.prefill += stopwatch.lap();
    return {};
  }
  Plan plan = scheduler_.plan();
  const policy::Distribution next = predict(plan);
  auto groups = scheduler_.record(plan, sample(plan, next));
  if (plan.ids.size() > plan.segments.size()) {
    seconds_.prefill += stopwatch.lap();
  } else {
    seconds_.decode += stopwatch.lap();
  }
  if (idle()) {
    graphs_.clear();
    cache_.clear();
    scheduler_.drop_cache();
  }
  return groups;
}

policy::Batch Sampler::batch_of(const Plan& plan) const {
  return decoder_.make_batch(plan.ids, plan.segments, plan.outputs, policy::KeyLocation::kInCache);
}

policy::Distribution Sampler::predict(Plan& plan) {
  const bool uses_cuda_graph = decoder_.ops().supports_cuda_graphs() && CudaGraphCache::pad(plan);
  const policy::Batch batch = batch_of(plan);
  // The LM head stays outside the CUDA graph: logits are large, and a graph never frees memory.
  const at::Tensor hidden = uses_cuda_graph
                                ? graphs_.run(batch, std::bind_front(&Sampler::forward, this))
                                : forward(batch);
  return decoder_.next_token(units_[0], batch, hidden);
}

at::Tensor Sampler::forward(const policy::Batch& batch) const {
  at::Tensor hidden = policy::Decoder::embed(units_[0], batch);
  for (size_t layer = 0; layer < cache_.size(); ++layer) {
    hidden = decoder_.block(units_[layer + 1], batch, hidden, &cache_[layer]);
  }
  return hidden;
}

std::vector<Token> Sampler::sample(const Plan& plan, const policy::Distribution& next) const {
  const int64_t version = loaded_version();
  const policy::Ops& ops = decoder_.ops();
  std::vector<Token> tokens;
  for (const auto& [id, logprob, entropy] :
       ops.sample(next, sample_requests(plan, options_, seed_), options_.filters)) {
    if (!std::isfinite(entropy)) throw policy::NonFiniteWeights(version, ops.dtype());
    tokens.push_back({id, logprob, entropy, version});
  }
  return tokens;
}

}  // namespace cohort::rollout
