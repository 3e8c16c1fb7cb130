#include "learner/pass_input.h"

#include <ATen/ops/tensor.h>

#include <algorithm>
#include <cmath>

#include "policy/upload.h"

namespace cohort::learner {
namespace {

policy::Segment whole(const comm::TokenIds& prompt) {
  const policy::Span rows{0, static_cast<int32_t>(prompt.size())};
  return {rows, {}, rows};
}

std::optional<int64_t> only_version(const comm::Group& group) {
  std::optional<int64_t> version;
  for (const comm::Completion& completion : group.completions) {
    for (size_t i = 0; i < completion.versions.size(); ++i) {
      if (!completion.mask[i]) continue;
      if (version.value_or(completion.versions[i]) != completion.versions[i]) return {};
      version = completion.versions[i];
    }
  }
  return version;
}

}  // namespace

PassInput input_of(const MicroBatch& micro_batch, const policy::Decoder& decoder) {
  using enum policy::KeyLocation;
  const at::Device device = decoder.ops().device();
  std::vector<policy::Sequence> sequences;
  sequences.reserve(micro_batch.images.size());
  for (const comm::Images& images : micro_batch.images) sequences.push_back({.images = images});
  PassInput input{.batch = decoder.make_batch(micro_batch.ids, micro_batch.segments,
                                              micro_batch.outputs, kInBatch, {}, {}, sequences),
                  .targets = policy::index_tensor(micro_batch.targets, device),
                  .predictions = policy::index_tensor(micro_batch.predictions, device),
                  .keeps_prompt = micro_batch.keeps_prompt};
  if (const std::vector<int32_t>& ids = micro_batch.prompt_to_hold; !ids.empty())
    input.prompt_to_hold =
        decoder.make_batch(ids, {whole(ids)}, {}, kInBatch, {}, {}, std::span(sequences).first(1));
  return input;
}

void replay_experts(PassInput& input, const MicroBatch& micro_batch,
                    const policy::Decoder& decoder) {
  if (decoder.config().experts_per_token() == 0) return;
  decoder.replay_experts(input.batch, micro_batch.experts);
  if (input.prompt_to_hold) decoder.replay_experts(*input.prompt_to_hold, micro_batch.held_experts);
}

void add_balance(PassInput& input, const MicroBatch& micro_batch, policy::Balance balance) {
  const at::Device device = input.targets.device();
  balance.copies = policy::upload(at::tensor(micro_batch.copies), device).unsqueeze(1);
  if (std::optional<policy::Batch>& held = input.prompt_to_hold) {
    held->balance.emplace(balance).copies = balance.copies.new_full(
        {held->ids.numel(), 1}, static_cast<double>(micro_batch.held_copies));
  }
  if (!micro_batch.unrouted.empty())
    balance.unrouted = policy::index_tensor(micro_batch.unrouted, device);
  input.batch.balance = balance;
}

ShareReuse::ShareReuse(policy::ActivationStore& store, std::vector<comm::Group> groups)
    : store_(&store), groups_(std::move(groups)), versions_(groups_.size()) {
  std::ranges::transform(groups_, versions_.begin(), only_version);
}

void ShareReuse::check_one(std::optional<size_t> among_last) {
  // It takes turns, since a sampler's fault may lie in some places of its batch and not in others.
  const auto turn = static_cast<size_t>(store_->version().value_or(0));
  size_t group = turn % groups_.size();
  size_t member = ((turn / groups_.size()) + group) % groups_[group].completions.size();
  if (among_last) {
    size_t from_end = turn % *among_last;
    for (group = groups_.size() - 1; from_end >= groups_[group].completions.size(); --group)
      from_end -= groups_[group].completions.size();
    member = groups_[group].completions.size() - 1 - from_end;
  }
  checked_group_ = group;
  checked_ids_ = groups_[group].completions[member].ids;
}

// Completions with the checked one's ids may share its rows, so they are computed too.
policy::Sequence ShareReuse::sequence_of(const MicroBatch::Owner& owner) const {
  const comm::Group& group = groups_[owner.group];
  const bool is_checked = checked_group_ == owner.group &&
                          (!owner.member || group.completions[*owner.member].ids == checked_ids_);
  if (is_checked || !store_->version() || versions_[owner.group] != store_->version()) return {};
  if (!owner.member) return {group.prompt.ids, {}, group.prompt.images};
  const comm::Completion& completion = group.completions[*owner.member];
  return {group.prompt.ids, completion.ids, group.images_of(completion)};
}

policy::Reuse ShareReuse::look_up(std::span<const policy::Segment> segments,
                                  std::span<const MicroBatch::Owner> owners) const {
  std::vector<policy::Sequence> sequences(owners.size());
  std::ranges::transform(owners, sequences.begin(),
                         std::bind_front(&ShareReuse::sequence_of, this));
  return {*store_, segments, sequences, policy::Reuse::Access::kRead};
}

int64_t ShareReuse::known_tokens(const MicroBatch& micro_batch) const {
  const std::vector<float> log_sums =
      look_up(micro_batch.segments, micro_batch.owners).log_sums(micro_batch.outputs);
  return std::ranges::count_if(micro_batch.predictions,
                               [&](int32_t index) { return !std::isnan(log_sums[index]); });
}

void ShareReuse::add_to(PassInput& input, const MicroBatch& micro_batch) const {
  const policy::Reuse& reuse =
      input.batch.reuse.emplace(look_up(micro_batch.segments, micro_batch.owners));
  if (input.prompt_to_hold) {
    input.prompt_to_hold->reuse = look_up(std::array{whole(micro_batch.prompt_to_hold)},
                                          std::span(micro_batch.owners).first(1));
  }
  std::vector<float> logprobs(micro_batch.targets.size());
  for (size_t token = 0; token < micro_batch.predictions.size(); ++token) {
    logprobs[micro_batch.predictions[token]] =
        static_cast<float>(micro_batch.sampler_logprobs[token]);
  }
  input.known = {at::tensor(logprobs), at::tensor(reuse.log_sums(micro_batch.outputs))};
}

}  // namespace cohort::learner
