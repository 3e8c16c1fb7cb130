#include "rollout/sampler.h"

#include <ATen/Parallel.h>
#include <ATen/core/grad_mode.h>

#include <algorithm>
#include <cmath>
#include <format>
#include <limits>

#include "rollout/memory.h"
#include "rollout/token_sampling.h"

namespace cohort::rollout {

Sampler::Sampler(policy::Decoder decoder, const Options& options, comm::TokenIds eos_ids,
                 uint64_t seed)
    : decoder_(std::move(decoder)),
      options_(options),
      eos_ids_(std::move(eos_ids)),
      seed_(seed),
      layouts_(policy::unit_layouts(decoder_.config())),
      units_(layouts_.size()),
      versions_(layouts_.size(), -1) {}

void Sampler::load(const comm::Bucket& bucket) {
  const policy::UnitLayout& layout = layouts_.at(bucket.unit);
  const policy::Ops& ops = decoder_.ops();
  for (size_t i = 0; i < layout.size(); ++i) {
    if (!bucket.buffers.at(i).defined()) continue;
    units_[bucket.unit].bind(layout[i], bucket.buffers[i].to(layout[i].dtype(ops.precision())));
    units_[bucket.unit].pack(layout[i], ops);
  }
  versions_[bucket.unit] = bucket.version;
}

int32_t Sampler::cache_slots(const std::vector<comm::Prompt>& prompts) const {
  int64_t wanted = 0;
  int64_t needed = 0;
  for (const comm::Prompt& prompt : prompts) {
    wanted += std::ssize(prompt.ids) + (options_.num_generations * options_.max_completion_length);
    needed = std::max(needed, std::ssize(prompt.ids) + options_.max_completion_length);
  }
  const policy::ModelConfig& model = decoder_.config();
  const auto slot_bytes = static_cast<double>(2 * model.layers * model.kv_heads * model.head_dim *
                                              at::elementSize(decoder_.ops().dtype()));
  const auto budget = static_cast<int64_t>(options_.memory_fraction *
                                           static_cast<double>(free_memory()) / slot_bytes);
  if (budget < needed) {
    throw std::runtime_error(
        std::format("The KV cache has room for {} tokens, but one sequence needs {}. Raise "
                    "rollout.memory_fraction, or lower rollout.max_completion_length.",
                    budget, needed));
  }
  return static_cast<int32_t>(
      std::min({wanted, budget, int64_t{std::numeric_limits<int32_t>::max()}}));
}

void Sampler::sample(const comm::Sample& request,
                     const std::function<void(std::vector<comm::Group>)>& after_pass) const {
  if (std::ranges::count(versions_, request.version) != std::ssize(versions_)) {
    throw std::logic_error(std::format(
        "The sampler does not hold all of version {} of the weights.", request.version));
  }
  const at::NoGradGuard no_grad;
  const policy::ModelConfig& model = decoder_.config();
  const int32_t slots = cache_slots(request.prompts);
  std::vector<policy::KeyValues> cache(model.layers);
  for (auto& layer : cache)
    layer = decoder_.ops().make_cache(slots, model.kv_heads, model.head_dim);

  Scheduler scheduler(options_, eos_ids_, slots);
  for (const comm::Prompt& prompt : request.prompts) scheduler.add(prompt);
  while (!scheduler.idle()) {
    const Plan plan = scheduler.plan();
    after_pass(scheduler.record(plan, run(plan, cache)));
  }
}

std::vector<Token> Sampler::run(const Plan& plan,
                                const std::vector<policy::KeyValues>& cache) const {
  const policy::Batch batch = decoder_.make_batch(plan.ids, plan.segments, plan.outputs);
  at::Tensor hidden = policy::Decoder::embed(units_[0], batch);
  for (size_t layer = 0; layer < cache.size(); ++layer) {
    hidden = decoder_.block(units_[layer + 1], batch, hidden, &cache[layer]);
  }
  const policy::Distribution next = decoder_.next_token(units_[0], batch, hidden);

  const int64_t version = versions_.front();
  const int64_t vocab_size = next.probs.size(1);
  std::vector<Token> tokens(plan.draws.size());
  at::parallel_for(0, std::ssize(tokens), 1, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const auto& [output, key] = plan.draws[i];
      const float entropy = next.entropy.const_data_ptr<float>()[output];
      if (!std::isfinite(entropy)) {
        const char* remedy = decoder_.ops().dtype() == at::kHalf
                                 ? "Try bf16-mixed, which has more range."
                             : version == 0 ? "Check the model's files."
                                            : "Lower optimizer.learning_rate.";
        throw std::runtime_error(std::format(
            "Version {} of the weights gives logits that are not finite. {}", version, remedy));
      }
      const int64_t row = output * vocab_size;
      const std::span probs(next.probs.const_data_ptr<float>() + row, vocab_size);
      const int32_t id = draw_token(probs, options_.truncation, uniform(seed_, key));
      tokens[i] = {id, next.logprobs.const_data_ptr<float>()[row + id], entropy, version};
    }
  });
  return tokens;
}

}  // namespace cohort::rollout
