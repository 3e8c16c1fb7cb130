#include "run/batches.h"

#include <algorithm>

#include "run/roles.h"

namespace cohort::run {

Batches::Batches(const Config& config, const Position& start, const std::vector<comm::Group>& saved,
                 std::vector<comm::Envelope>& outbox)
    : config_(config),
      outbox_(outbox),
      size_(config.rollout.prompts_per_step),
      first_step_(start.step + 1),
      first_group_(start.groups),
      cursor_(start.cursor) {
  for (const comm::Group& group : saved) saved_[group.prompt.group] = group;
}

void Batches::release(int64_t step) {
  released_step_ = step;
  draw();
}

void Batches::draw() {
  if (is_drawing_ || first_step_ + std::ssize(batches_) > released_step_) return;
  is_drawing_ = true;  // one at a time, since each starts where the last ended
  outbox_.push_back({kTextWorker, comm::Draw{cursor_, drawn_groups(), size_}});
}

std::optional<std::vector<comm::Prompt>> Batches::on(const comm::Drawn& drawn) {
  if (!is_drawing_ || std::ssize(drawn.prompts) != size_) return {};
  is_drawing_ = false;
  cursor_ = drawn.cursor;
  Batch& batch = batches_.emplace_back(cursor_);
  batch.texts.resize(size_);
  std::vector<comm::Prompt> unsampled;
  for (const comm::Prompt& prompt : drawn.prompts) {
    auto saved = saved_.extract(prompt.group);
    batch.groups.push_back({saved ? saved.mapped().prompt : prompt});
    saved ? fill(prompt.group, std::move(saved.mapped().completions)) : unsampled.push_back(prompt);
  }
  draw();
  return unsampled;
}

void Batches::fill(int64_t group, std::vector<comm::Completion> completions) {
  const int64_t place = group - first_group_;
  Batch& batch = batches_.at(place / size_);
  comm::Group& filled = batch.groups.at(place % size_);
  filled.completions = std::move(completions);
  ++batch.sampled;
  comm::Score score{first_step_ + (place / size_), group, filled.prompt.row};
  if (score.step > config_.steps) return;  // it is sampled only for the last checkpoint
  for (const auto& completion : filled.completions) score.completions.push_back(completion.ids);
  outbox_.push_back({kTextWorker, std::move(score)});
  ++scoring_;
}

bool Batches::on(const comm::Scored& scored) {
  if (scored.group < first_group_ || scored.group >= drawn_groups()) return false;
  const int64_t place = scored.group - first_group_;
  Batch& batch = batches_[place / size_];
  comm::Group& group = batch.groups[place % size_];
  const size_t members = group.completions.size();
  const auto has_all = [&](const auto& scores) { return scores.size() == config_.rewards.size(); };
  if (members == 0 || !group.advantages.empty() || scored.completions.size() != members ||
      scored.rewards.size() != members || !std::ranges::all_of(scored.rewards, has_all)) {
    return false;
  }
  std::vector<double> weights(config_.rewards.size());
  std::ranges::transform(config_.rewards, weights.begin(), &RewardConfig::weight);
  GroupText& text = batch.texts[place % size_] = {scored};
  for (const auto& scores : scored.rewards)
    text.rewards.push_back(learner::combine(scores, weights));
  group.advantages = learner::advantages(text.rewards);
  ++batch.scored;
  --scoring_;
  return true;
}

bool Batches::is_sampled(int64_t step) const {
  return step - first_step_ < std::ssize(batches_) && batches_[step - first_step_].sampled == size_;
}

bool Batches::is_scored(int64_t step) const {
  return is_sampled(step) && batches_[step - first_step_].scored == size_;
}

void Batches::copy_oldest(Step& step) const {
  const Batch& batch = batches_.front();
  step.groups = batch.groups;
  step.texts = batch.texts;
  step.position.cursor = batch.cursor;
  step.position.groups += size_;
  for (const GroupText& text : batch.texts) step.times.reward += text.scored.seconds;
  for (const comm::Group& group : batch.groups) {
    for (const comm::Completion& completion : group.completions) {
      step.position.tokens += std::ssize(group.prompt.ids) + std::ssize(completion.ids);
    }
  }
}

void Batches::pop() {
  batches_.pop_front();
  ++first_step_;
  first_group_ += size_;
}

std::vector<comm::Group> Batches::sampled_groups(int64_t count) const {
  std::vector<comm::Group> groups;
  for (int64_t index = 0; index < std::min(count, std::ssize(batches_)); ++index) {
    for (const comm::Group& group : batches_[index].groups) {
      if (!group.completions.empty()) groups.push_back({group.prompt, group.completions});
    }
  }
  return groups;
}

}  // namespace cohort::run
