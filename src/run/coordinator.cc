#include "run/coordinator.h"

#include <algorithm>
#include <format>
#include <utility>

namespace cohort::run {
namespace {

constexpr int64_t kMaxSkippedInARow = 10;

bool is_whole(const comm::Completion& completion) {
  const size_t size = completion.ids.size();
  return size > 0 && completion.logprobs.size() == size && completion.versions.size() == size &&
         completion.mask.size() == size;
}

}  // namespace

Coordinator::Actions Coordinator::start(double now) {
  now_ = now;
  enter(Phase::kPublishing);
  send(kRank, comm::Publish{step_.position.step});
  return std::exchange(actions_, {});
}

Coordinator::Actions Coordinator::handle(const comm::Envelope& envelope, double now) {
  now_ = now;
  if (!std::visit([this](const auto& message) { return this->on(message); }, envelope.message)) {
    throw std::runtime_error(std::format("{} sent a {} message that does not fit the step.",
                                         envelope.peer, comm::name_of(envelope.message)));
  }
  return std::exchange(actions_, {});
}

std::string Coordinator::awaited() const {
  const bool scoring = phase_ == Phase::kSampling && unsampled_ == 0;
  return scoring || phase_ == Phase::kDrawing ? kTextWorker : kRank;
}

bool Coordinator::on(const comm::Published& published) {
  const Position position = step_.position;
  if (phase_ != Phase::kPublishing || published.version != position.step) return false;
  if (!step_.groups.empty()) {
    step_.sync_bytes = published.bytes;
    step_.times.sync = now_ - phase_began_;
    step_.times.step = now_ - step_began_;
    actions_.finished = std::exchange(step_, {position});
  }
  if (position.step >= config_.steps) {
    enter(Phase::kDone);
    return true;
  }
  step_began_ = now_;
  enter(Phase::kDrawing);
  send(kTextWorker, comm::Draw{position.cursor, position.groups, config_.rollout.prompts_per_step});
  return true;
}

bool Coordinator::on(const comm::Drawn& drawn) {
  const int64_t count = config_.rollout.prompts_per_step;
  if (phase_ != Phase::kDrawing || std::ssize(drawn.prompts) != count) return false;
  for (const comm::Prompt& prompt : drawn.prompts) step_.groups.push_back({prompt});
  step_.texts.resize(count);
  step_.position.cursor = drawn.cursor;
  step_.position.groups += count;
  unsampled_ = unscored_ = count;
  enter(Phase::kSampling);
  send(kRank, comm::Sample{step_.position.step, drawn.prompts});
  return true;
}

bool Coordinator::on(const comm::Sampled& sampled) {
  const auto& completions = sampled.group.completions;
  const auto index = index_of(sampled.group.prompt.group);
  if (!index || !step_.groups[*index].completions.empty() ||
      std::ssize(completions) != config_.rollout.num_generations ||
      !std::ranges::all_of(completions, is_whole)) {
    return false;
  }
  comm::Group& group = step_.groups[*index];
  group.completions = completions;
  comm::Score score{step_.position.step + 1, group.prompt.group, group.prompt.row};
  for (const comm::Completion& completion : completions) {
    score.completions.push_back(completion.ids);
    step_.position.tokens += std::ssize(group.prompt.ids) + std::ssize(completion.ids);
  }
  if (--unsampled_ == 0) step_.times.rollout = now_ - phase_began_;
  send(kTextWorker, std::move(score));
  return true;
}

bool Coordinator::on(const comm::Scored& scored) {
  const auto index = index_of(scored.group);
  if (!index) return false;
  comm::Group& group = step_.groups[*index];
  const size_t members = group.completions.size();
  const auto has_all = [&](const auto& scores) { return scores.size() == config_.rewards.size(); };
  if (members == 0 || !group.advantages.empty() || scored.completions.size() != members ||
      scored.rewards.size() != members || !std::ranges::all_of(scored.rewards, has_all)) {
    return false;
  }
  std::vector<double> weights(config_.rewards.size());
  std::ranges::transform(config_.rewards, weights.begin(), &RewardConfig::weight);
  GroupText& text = step_.texts[*index] = {scored};
  for (const auto& scores : scored.rewards)
    text.rewards.push_back(learner::combine(scores, weights));
  group.advantages = learner::advantages(text.rewards);
  step_.times.reward += scored.seconds;
  if (--unscored_ == 0) {
    enter(Phase::kTraining);
    send(kRank, comm::Train{step_.groups});
  }
  return true;
}

bool Coordinator::on(const comm::Trained& trained) {
  if (phase_ != Phase::kTraining) return false;
  step_.trained = trained;
  step_.times.learn = now_ - phase_began_;
  Position& position = step_.position;
  ++position.step;
  ++(trained.skipped ? position.skipped_updates : position.updates);
  position.skipped_in_a_row = trained.skipped ? position.skipped_in_a_row + 1 : 0;
  if (position.skipped_in_a_row == kMaxSkippedInARow) {
    throw std::runtime_error(std::format(
        "The gradient was not finite in {} steps in a row. Lower optimizer.learning_rate.",
        kMaxSkippedInARow));
  }
  enter(Phase::kPublishing);
  send(kRank, comm::Publish{position.step});
  return true;
}

void Coordinator::send(std::string peer, comm::Message message) {
  actions_.messages.push_back({std::move(peer), std::move(message)});
}

void Coordinator::enter(Phase phase) {
  phase_ = phase;
  phase_began_ = now_;
}

std::optional<size_t> Coordinator::index_of(int64_t group) const {
  const int64_t first = step_.position.groups - std::ssize(step_.groups);
  if (phase_ != Phase::kSampling || group < first || group >= step_.position.groups) return {};
  return group - first;
}

}  // namespace cohort::run
