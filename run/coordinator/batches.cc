#include "run/coordinator/batches.h"

#include <algorithm>
#include <ranges>

#include "comm/protocol/peer_names.h"
#include "run/coordinator/scores.h"

namespace cohort::run {
namespace {

comm::Group with_advantages(comm::Group group, const std::vector<double>& by_member) {
  for (const size_t member : group.members()) group.advantages.push_back(by_member.at(member));
  return group;
}

}  // namespace

Batches::Batches(const RunPlan& plan, const Position& start,
                 const std::vector<PrefetchedGroup>& saved, std::vector<comm::Envelope>& outbox)
    : plan_(plan),
      outbox_(outbox),
      oldest_step_(start.step + 1),
      next_group_(start.groups),
      cursor_(start.cursor) {
  for (const PrefetchedGroup& group : saved) saved_[group.prompt.group] = group;
}

void Batches::release(int64_t step) {
  released_step_ = step;
  fetch_next_batch();
}

void Batches::fetch_next_batch() {
  // One fetch at a time, since each starts where the last ended.
  const int64_t step = oldest_step_ + std::ssize(batches_);
  const bool may_replace = is_dynamic() && !batches_.empty() && !batches_.back().is_settled;
  if (fetching_ > 0 || may_replace || step > released_step_) return;
  batches_.push_back({step, next_group_});
  fetch_prompts(plan_.rollout.prompts_per_step);
}

void Batches::fetch_prompts(int64_t count) {
  fetching_ = count;
  outbox_.push_back(
      {comm::kTextWorker, comm::FetchPrompts{cursor_, next_group_, count, batches_.back().step,
                                             batches_.front().first_group}});
}

std::optional<std::vector<comm::Prompt>> Batches::on(const comm::PromptsFetched& fetched) {
  if (fetching_ == 0 || fetched_.is_waiting() || std::ssize(fetched.prompts) != fetching_)
    return {};
  batches_.back().cursor = fetched.cursor;
  fetched_.add(fetched.prompts);
  return end_fetch();
}

std::optional<std::vector<comm::Prompt>> Batches::on(const comm::ImagesEncoded& encoded) {
  if (!fetched_.on(encoded)) return {};
  return end_fetch();
}

/// Adds the fetched prompts to their batch, once their images are encoded.
std::vector<comm::Prompt> Batches::end_fetch() {
  const std::vector<comm::Prompt> prompts = fetched_.take();
  if (prompts.empty()) return {};
  next_group_ += std::exchange(fetching_, 0);
  Batch& batch = batches_.back();
  cursor_ = batch.cursor;
  for (const comm::Prompt& prompt : prompts) batch.groups.push_back({prompt});
  batch.scored_groups.resize(batch.groups.size());

  std::vector<comm::Prompt> unsampled;
  for (const comm::Prompt& prompt : prompts) {
    auto saved = saved_.extract(prompt.group);
    // A data.map with a generator of its own may now map the row to another prompt.
    if (saved && saved.mapped().prompt.ids == prompt.ids &&
        saved.mapped().prompt.images == prompt.images) {
      restore(std::move(saved.mapped()));
    } else {
      unsampled.push_back(prompt);
    }
  }
  fetch_next_batch();
  return unsampled;
}

void Batches::restore(PrefetchedGroup saved) {
  if (!saved.scored) {
    fill(saved.prompt.group, std::move(saved.completions));
    return;
  }
  place(saved.prompt.group, std::move(saved.completions));
  ++scoring_;
  if (!on(*saved.scored)) throw std::runtime_error("The checkpoint's rewards do not fit the run.");
}

Batches::Batch* Batches::batch_of(int64_t group) {
  const auto after = std::ranges::upper_bound(batches_, group, {}, &Batch::first_group);
  return after == batches_.begin() || group >= next_group_ ? nullptr : &*std::prev(after);
}

Batches::Batch& Batches::place(int64_t group, std::vector<comm::Completion> completions) {
  Batch& batch = *batch_of(group);
  batch.groups.at(group - batch.first_group).completions = std::move(completions);
  ++batch.sampled;
  return batch;
}

void Batches::fill(int64_t group, std::vector<comm::Completion> completions) {
  const Batch& batch = place(group, std::move(completions));
  // A batch after the last step is only for the last checkpoint.
  if (batch.step > plan_.steps && !saves_when_scored()) return;
  if (!plan_.scores_in_order) {
    request_call(batch, group - batch.first_group);
    return;
  }
  const int64_t size = plan_.caller.prompts_per_call;
  for (Batch& each : batches_) {
    while (each.in_order < std::ssize(each.groups)) {
      if (!request_call(each, each.in_order)) return;
      each.in_order = std::min(((each.in_order / size) + 1) * size, std::ssize(each.groups));
    }
  }
}

/// Requests the rewards of the call that has a batch's group. Returns false if one of its groups is
/// not yet sampled. A call's groups follow each other, and replacements are fetched once all before
/// are scored.
bool Batches::request_call(const Batch& batch, int64_t index) {
  const int64_t size = plan_.caller.prompts_per_call;
  const int64_t first = index / size * size;
  std::vector<const comm::Group*> call;
  for (index = first; index < std::min(first + size, std::ssize(batch.groups)); ++index) {
    if (batch.scored_groups[index].rewards.empty()) call.push_back(&batch.groups[index]);
  }
  const int64_t requests = request_scores(batch.step, call, outbox_);
  scoring_ += requests;
  return requests == std::ssize(call);
}

bool Batches::on(const comm::Scored& scored) {
  Batch* batch = batch_of(scored.group);
  if (batch == nullptr) return false;
  const size_t index = scored.group - batch->first_group;
  auto scored_group = read_scores(scored, batch->groups[index], plan_);
  if (!scored_group || !batch->scored_groups[index].rewards.empty()) return false;
  batch->scored_groups[index] = std::move(*scored_group);
  --scoring_;
  if (++batch->scored == std::ssize(batch->groups)) settle_or_replace(*batch);
  return true;
}

void Batches::settle_or_replace(Batch& batch) {
  throw_if_all_failed(batch.scored_groups);
  const int64_t missing =
      plan_.rollout.prompts_per_step -
      std::ranges::count_if(batch.scored_groups, &ScoredGroup::has_reward_variance);
  if (missing > 0 && batch.rounds < plan_.learner.grpo.dynamic_sampling) {
    ++batch.rounds;
    fetch_prompts(missing);
    return;
  }
  settle(batch);
  fetch_next_batch();
}

void Batches::settle(Batch& batch) {
  batch.is_settled = true;
  // Where the replacements did not suffice, the first zero-variance groups fill the batch.
  int64_t zero_variance_places =
      plan_.rollout.prompts_per_step -
      std::ranges::count_if(batch.scored_groups, &ScoredGroup::has_reward_variance);
  for (size_t index = 0; index < batch.groups.size(); ++index) {
    if (batch.scored_groups[index].has_reward_variance() || zero_variance_places-- > 0)
      batch.kept.push_back(index);
  }
  compute_advantages(batch);
}

void Batches::compute_advantages(Batch& batch) {
  std::vector<learner::GroupRewards> rewards;
  for (const size_t index : batch.kept) {
    const ScoredGroup& scored_group = batch.scored_groups[index];
    rewards.push_back({scored_group.scored.rewards, scored_group.rewards});
  }
  if (std::holds_alternative<learner::Baseline>(plan_.learner.grpo.advantage)) {
    const learner::GrpoOptions& grpo = plan_.learner.grpo;
    const std::vector<double> weights = plan_.reward_weights(rewards[0].scores[0].size());
    const size_t size = rewards.size() / grpo.generation_batches;
    for (size_t first = 0; first < rewards.size(); first += size) {
      std::ranges::move(
          learner::batch_advantages(std::span(rewards).subspan(first, size), weights, grpo),
          std::back_inserter(batch.advantages));
    }
    return;
  }
  comm::ComputeAdvantages request{batch.step};
  for (size_t index = 0; index < rewards.size(); ++index) {
    request.rewards.push_back(rewards[index].totals);
    request.scores.push_back(rewards[index].scores);
    comm::Group& group = request.groups.emplace_back(batch.groups[batch.kept[index]]);
    group.prompt.images = {};
    for (comm::Completion& completion : group.completions)
      completion = {.ids = completion.ids,
                    .logprobs = completion.logprobs,
                    .mask = completion.mask,
                    .part = completion.part};
  }
  outbox_.push_back({comm::kTextWorker, std::move(request)});
  ++scoring_;
}

bool Batches::on(const comm::AdvantagesComputed& computed) {
  const auto batch = std::ranges::find(batches_, computed.step, &Batch::step);
  if (batch == batches_.end() || !batch->is_settled || !batch->advantages.empty() ||
      computed.advantages.size() != batch->kept.size()) {
    return false;
  }
  batch->advantages = computed.advantages;
  batch->token_advantages = computed.token_advantages;
  --scoring_;
  return true;
}

std::vector<comm::Group> Batches::ask_again() {
  fetched_.clear();
  if (fetching_ > 0) fetch_prompts(fetching_);
  scoring_ = 0;
  std::vector<comm::Group> unscored;
  for (Batch& batch : batches_) {
    if (batch.is_settled && batch.advantages.empty()) compute_advantages(batch);
    for (size_t index = 0; index < batch.groups.size(); ++index) {
      comm::Group& group = batch.groups[index];
      if (group.completions.empty() || !batch.scored_groups[index].rewards.empty()) continue;
      --batch.sampled;
      unscored.push_back({group.prompt, std::exchange(group.completions, {})});
    }
  }
  return unscored;
}

bool Batches::is_sampled(int64_t step) const {
  if (saves_when_scored() || step - oldest_step_ >= std::ssize(batches_)) return is_scored(step);
  return batches_[step - oldest_step_].sampled == plan_.rollout.prompts_per_step;
}

bool Batches::is_scored(int64_t step) const {
  return step - oldest_step_ < std::ssize(batches_) &&
         !batches_[step - oldest_step_].advantages.empty();
}

bool Batches::awaits_only_rewards() const {
  if (batches_.empty()) return false;
  const Batch& batch = batches_.front();
  return batch.sampled == std::ssize(batch.groups) && batch.scored < batch.sampled;
}

std::vector<comm::Group> Batches::take_scored() {
  std::vector<comm::Group> groups;
  if (batches_.empty()) return groups;
  for (Batch& batch = batches_.front(); batch.taken < batch.groups.size(); ++batch.taken) {
    const ScoredGroup& scored_group = batch.scored_groups[batch.taken];
    if (scored_group.rewards.empty()) break;
    const learner::GroupRewards rewards{scored_group.scored.rewards, scored_group.rewards};
    const std::vector<double> by_member =
        learner::batch_advantages({&rewards, 1}, {}, plan_.learner.grpo).front();
    groups.push_back(with_advantages(batch.groups[batch.taken], by_member));
  }
  return groups;
}

void Batches::copy_oldest(Step& step) const {
  const Batch& batch = batches_.front();
  step.position.cursor = batch.cursor;
  step.position.groups += std::ssize(batch.groups);
  for (size_t index = 0; index < batch.groups.size(); ++index) {
    const comm::Group& group = batch.groups[index];
    const ScoredGroup& scored_group = batch.scored_groups[index];
    step.times.reward += scored_group.scored.seconds;
    for (const comm::Completion& completion : group.completions) {
      step.position.tokens += std::ssize(group.prompt_of(completion)) + completion.loss_tokens();
    }
    if (!std::ranges::binary_search(batch.kept, index)) {
      step.replaced.push_back(scored_group);
      continue;
    }
    comm::Group kept = with_advantages(group, batch.advantages[step.groups.size()]);
    for (size_t i = 0; i < kept.completions.size() && !batch.token_advantages.empty(); ++i)
      kept.completions[i].token_advantages = batch.token_advantages.at(step.groups.size()).at(i);
    step.groups.push_back(std::move(kept));
    step.scored_groups.push_back(scored_group);
  }
}

void Batches::pop() {
  batches_.pop_front();
  ++oldest_step_;
}

std::vector<PrefetchedGroup> Batches::sampled_groups(int64_t count) const {
  std::vector<PrefetchedGroup> groups;
  for (const Batch& batch : std::views::take(batches_, count)) {
    for (size_t index = 0; index < batch.groups.size(); ++index) {
      const comm::Group& group = batch.groups[index];
      const ScoredGroup& scored_group = batch.scored_groups[index];
      if (!plan_.saves_scores()) {
        if (!group.completions.empty()) groups.push_back({group});
      } else if (!scored_group.rewards.empty()) {
        groups.push_back({group, scored_group.scored});
      }
    }
  }
  return groups;
}

}  // namespace cohort::run
