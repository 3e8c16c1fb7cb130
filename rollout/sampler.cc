#include "rollout/sampler.h"

#include <ATen/Parallel.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/cat.h>

#include <fmt/format.h>
#include <algorithm>
#include <cmath>
#include <ranges>
#include <utility>

#include "base/stopwatch.h"
#include "policy/non_finite_weights.h"
#include "policy/upload.h"
#include "rollout/memory.h"
#include "rollout/token_sampling.h"

namespace cohort::rollout {

Sampler::Sampler(policy::Decoder decoder, const Options& options, StopRule stop_rule, uint64_t seed)
    : decoder_(std::move(decoder)),
      options_(options),
      seed_(seed),
      weights_(decoder_.make_weights()),
      versions_(weights_.units.size(), -1),
      scheduler_(options.max_completion_length, std::move(stop_rule)) {
  update_limits();
}

void Sampler::suppress(const std::vector<int32_t>& ids) {
  if (!ids.empty()) suppressed_ = policy::index_tensor(ids, decoder_.ops().device());
}

void Sampler::pace_by_store() {
  is_paced_ = true;
  update_limits();
}

void Sampler::load(int64_t version, size_t unit, std::span<const at::Tensor> buffers) {
  policy::UnitWeights& weights = weights_.units.at(unit);
  if (graphs_.empty()) {
    weights.bind_for_sampling(buffers);
  } else {  // they go on reading the old addresses
    policy::UnitWeights newer = weights;
    newer.bind_for_sampling(buffers);
    weights.overwrite(newer);
  }
  versions_[unit] = version;
  if (store_ != nullptr) store_->reset(version);
  scheduler_.invalidate_cache();
  free_unused_cache();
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
  for (const comm::Prompt& prompt : request.prompts) {
    const int32_t members = options_.num_generations_for(prompt);
    for (int32_t member = 0; member < members; ++member) scheduler_.add(prompt, member);
    const comm::Prompt without_images{prompt.group, prompt.row, prompt.ids};
    groups_[prompt.group] = {{without_images, std::vector<comm::Completion>(members)}, members};
    last_prompt_ = prompt;
  }
  update_limits();
}

void Sampler::add(const comm::SampleTurn& request) {
  const comm::Prompt& prompt = request.prompt;
  if (idle()) update_limits();
  const int64_t room =
      scheduler_.longest_after(std::ssize(prompt.ids)) - std::ssize(request.history);
  if (room <= 0) {
    refused_.push_back({prompt.group, request.sequence, {}});
    return;
  }
  comm::TurnOptions options = request.options;
  options.max_tokens = std::min(room, options.max_tokens.value_or(room));
  scheduler_.add(prompt, request.sequence, request.history, std::move(options));
  playing_[prompt.group] = options_.num_generations_for(prompt);
  last_prompt_ = prompt;
}

void Sampler::forget(int64_t group) {
  playing_.erase(group);
  scheduler_.forget(group);
  free_unused_cache();
}

comm::Capacity Sampler::capacity() const {
  int64_t sequences =
      scheduler_.room(std::ssize(last_prompt_.ids), options_.num_generations_for(last_prompt_));
  for (const OpenGroup& open : std::views::values(groups_))
    sequences += std::ssize(open.group.completions);
  for (const int32_t members : std::views::values(playing_)) sequences += members;
  return {sequences};
}

void Sampler::update_limits() {
  const policy::Ops& ops = decoder_.ops();
  const bool on_gpu = !ops.device().is_cpu();
  const SamplingCosts costs = sampling_costs(decoder_.config(), ops.precision(), on_gpu);
  const int64_t free_bytes = free_memory(ops.device()) + cache_.bytes();
  Resources resources{on_gpu, at::get_num_threads(), free_bytes};
  if (is_paced_ && !comm::is_eval(last_prompt_.group)) {
    const int64_t completion = training_completions_ > 0 ? training_tokens_ / training_completions_
                                                         : options_.max_completion_length;
    resources.batch_sequences = options_.prompts_per_step * options_.num_generations;
    resources.kept_sequences =
        store_->max_tokens() /
        (completion + (std::ssize(last_prompt_.ids) / options_.num_generations));
  }
  scheduler_.set_limits(limits_for(resources, costs, options_.memory_fraction));
}

void Sampler::free_unused_cache() {
  if (keeps_cache_ || !scheduler_.empty()) return;
  scheduler_.release_cache();
  graphs_.clear();
  cache_.clear();
}

Sampler::Finished Sampler::run_pass() {
  if (!refused_.empty()) return {.turns = std::exchange(refused_, {})};
  const at::NoGradGuard no_grad;
  const at::AutoDispatchBelowADInplaceOrView no_tracking;  // which decoding's small ops would feel
  Stopwatch stopwatch;
  Plan plan = scheduler_.plan();
  computed_tokens_ += std::ssize(plan.ids);
  if (cache_.is_resized_by(plan.cache_changes)) graphs_.clear();
  cache_.apply(plan.cache_changes, decoder_);
  const std::vector<Token> tokens = run(plan);
  Finished finished = collect(scheduler_.record(plan, tokens));
  if (plan.ids.size() > plan.segments.size()) {
    seconds_.prefill += stopwatch.lap();
  } else {
    seconds_.decode += stopwatch.lap();
  }
  return finished;
}

/// Nothing trains on an evaluation's tokens, so they are left out of the store.
std::optional<policy::Reuse> Sampler::reuse_for(const Plan& plan,
                                                std::span<const policy::Sequence> sequences) const {
  const auto is_eval = [](const Plan::Owner& owner) { return comm::is_eval(owner.group); };
  if (store_ == nullptr || std::ranges::any_of(plan.owners, is_eval)) return {};
  return policy::Reuse(*store_, plan.segments, sequences, policy::Reuse::Access::kReadAndKeep);
}

/// After an image, a placeholder would stand for one that is not there.
void Sampler::suppress_in(const policy::Distribution& next, const Plan& plan) const {
  std::vector<int32_t> rows;
  for (const Plan::NextToken& token : plan.next_tokens) {
    if (token.follows_image) rows.push_back(token.output);
  }
  const int64_t placeholder = decoder_.config().placeholder.value_or(INT32_MAX);
  const auto set = [&](const at::Tensor& values, float never) {
    if (suppressed_.defined()) values.index_fill_(1, suppressed_, never);
    if (rows.empty() || placeholder >= values.size(1)) return;
    values.select(1, placeholder)
        .index_fill_(0, policy::index_tensor(rows, values.device()), never);
  };
  set(next.logprobs, -INFINITY);
  if (next.probs.defined()) set(next.probs, 0);
}

std::vector<Token> Sampler::run(Plan& plan) {
  const policy::Ops& ops = decoder_.ops();
  const bool uses_cuda_graph = ops.supports_cuda_graphs() && CudaGraphCache::pad(plan);
  std::vector<policy::Sequence> sequences(plan.owners.size());
  std::ranges::transform(plan.owners, sequences.begin(),
                         [&](const Plan::Owner& owner) { return scheduler_.sequence_of(owner); });
  policy::Batch batch =
      decoder_.make_batch(plan.ids, plan.segments, plan.outputs, policy::KeyLocation::kInCache,
                          plan.windowed_segments, plan.recurrent_segments, sequences);
  batch.reuse = reuse_for(plan, sequences);
  // The LM head stays outside the CUDA graph: logits are large, and a graph never frees memory.
  const PassOutput output = uses_cuda_graph
                                ? graphs_.run(batch, std::bind_front(&Sampler::forward, this))
                                : forward(batch);

  std::vector<Token> tokens;
  if (!plan.next_tokens.empty()) {
    const int64_t version = loaded_version();
    const policy::Distribution next = decoder_.next_token(weights_.root(), batch, output.hidden);
    if (batch.reuse) batch.reuse->keep_log_sums(plan.outputs, next.log_sums);
    suppress_in(next, plan);
    for (const auto& [id, logprob, entropy] :
         ops.sample(next, sample_requests(plan, options_, seed_), options_.filters)) {
      if (!std::isfinite(entropy)) throw policy::NonFiniteWeights(version, ops.dtype());
      tokens.push_back({id, logprob, entropy, version});
    }
  }
  if (output.experts.defined()) {
    const at::Tensor experts = output.experts.cpu();
    scheduler_.record_experts(plan, {experts.const_data_ptr<uint8_t>(), experts.nbytes()});
  }
  return tokens;
}

PassOutput Sampler::forward(const policy::Batch& batch) const {
  const policy::Stream stream = decoder_.forward(weights_, batch, cache_.layers());
  if (stream.experts.empty()) return {stream.hidden};
  return {stream.hidden, at::cat(stream.experts, 1).to(at::kByte)};
}

/// The one turn of a whole group's member is its completion.
Sampler::Finished Sampler::collect(std::vector<Turn> turns) {
  Finished finished;
  for (Turn& turn : turns) {
    const auto open = groups_.find(turn.group);
    if (open == groups_.end()) {
      finished.turns.push_back(std::move(turn));
      continue;
    }
    scheduler_.forget(turn.group, turn.member);
    free_unused_cache();
    if (turn.member > 0) turn.completion.prompt_experts = {};
    open->second.group.completions[turn.member] = std::move(turn.completion);
    if (--open->second.unfinished > 0) continue;
    const comm::Group& group =
        finished.groups.emplace_back(std::move(groups_.extract(open).mapped().group));
    if (comm::is_eval(turn.group)) continue;
    training_completions_ += std::ssize(group.completions);
    for (const comm::Completion& each : group.completions) training_tokens_ += std::ssize(each.ids);
  }
  return finished;
}

}  // namespace cohort::rollout
