#include "run/coordinator.h"

#include <algorithm>
#include <format>
#include <utility>

#include "learner/packing.h"
#include "run/roles.h"
#include "run/update.h"

namespace cohort::run {
namespace {

bool is_whole(const comm::Completion& completion) {
  const size_t size = completion.ids.size();
  return size > 0 && completion.logprobs.size() == size && completion.versions.size() == size &&
         completion.mask.size() == size;
}

}  // namespace

Coordinator::Coordinator(Config config, const Position& start, std::string saving_folder)
    : config_(std::move(config)),
      saving_folder_(std::move(saving_folder)),
      finished_(start),
      saved_step_(start.step),
      step_{start} {}

Coordinator::Actions Coordinator::start(double now) {
  now_ = now;
  publish();
  return std::exchange(actions_, {});
}

Coordinator::Actions Coordinator::handle(const comm::Envelope& envelope, double now) {
  now_ = now;
  sender_ = envelope.peer;
  const bool fits =
      std::visit([this](const auto& body) { return this->on(body); }, envelope.message);
  if (!fits && !interrupted_) {  // answers still come for a step that was given up
    throw std::runtime_error(std::format("{} sent a {} message that does not fit the step.",
                                         envelope.peer, comm::name_of(envelope.message)));
  }
  return std::exchange(actions_, {});
}

Coordinator::Actions Coordinator::interrupt(double now) {
  now_ = now;
  interrupted_ = true;
  if (phase_ == Phase::kDrawing || phase_ == Phase::kSampling || phase_ == Phase::kTraining) {
    save_or_go_on();
  }
  return std::exchange(actions_, {});
}

std::string Coordinator::awaited() const {
  std::string names;
  for (auto peer = owing_.begin(); peer != owing_.end(); peer = owing_.upper_bound(*peer)) {
    names += (names.empty() ? "" : " and ") + *peer;
  }
  return names;
}

void Coordinator::publish() {
  enter(Phase::kPublishing);
  ask_ranks(config_.learner.ranks, comm::Publish{step_.position.step});
}

bool Coordinator::on(const comm::Published& published) {
  if (published.version != step_.position.step || !answered(Phase::kPublishing)) return false;
  step_.sync_bytes += published.bytes;
  if (!owing_.empty()) return true;
  if (step_.position.step > finished_.step) {
    step_.times.sync = now_ - phase_began_;
    step_.times.step = now_ - step_began_;
    finished_ = step_.position;
    actions_.finished = std::move(step_);
  }
  save_or_go_on();
  return true;
}

void Coordinator::save_or_go_on() {
  step_ = {finished_};
  const int64_t every = config_.checkpoint.every;
  const bool ends = interrupted_ || finished_.step >= config_.steps;
  if (finished_.step > saved_step_ && (ends || (every > 0 && finished_.step % every == 0))) {
    enter(Phase::kSaving);
    ask_ranks(config_.learner.shards(), comm::Save{saving_folder_});  // the first replica
  } else if (ends) {
    enter(Phase::kDone);
  } else {
    step_began_ = now_;
    enter(Phase::kDrawing);
    ask(kTextWorker,
        comm::Draw{finished_.cursor, finished_.groups, config_.rollout.prompts_per_step});
  }
}

bool Coordinator::on(const comm::Saved& /*saved*/) {
  if (!answered(Phase::kSaving)) return false;
  if (!owing_.empty()) return true;
  actions_.saved = finished_;
  saved_step_ = finished_.step;
  save_or_go_on();
  return true;
}

bool Coordinator::on(const comm::Drawn& drawn) {
  const int64_t count = config_.rollout.prompts_per_step;
  if (std::ssize(drawn.prompts) != count || !answered(Phase::kDrawing)) return false;
  step_.texts.resize(count);
  step_.position.cursor = drawn.cursor;
  step_.position.groups += count;
  enter(Phase::kSampling);
  std::map<std::string, std::vector<comm::Prompt>> shares;
  for (const comm::Prompt& prompt : drawn.prompts) {
    const std::string rank = rank_name(std::ssize(step_.groups) % config_.learner.ranks);
    step_.groups.push_back({prompt});
    shares[rank].push_back(prompt);
    owing_.insert(rank);
  }
  for (auto& [rank, prompts] : shares) {
    actions_.messages.push_back({rank, comm::Sample{finished_.step, std::move(prompts)}});
  }
  return true;
}

bool Coordinator::on(const comm::Sampled& sampled) {
  const auto& completions = sampled.group.completions;
  const auto index = index_of(sampled.group.prompt.group);
  if (!index || !step_.groups[*index].completions.empty() ||
      std::ssize(completions) != config_.rollout.num_generations ||
      !std::ranges::all_of(completions, is_whole) || !answered(Phase::kSampling)) {
    return false;
  }
  comm::Group& group = step_.groups[*index];
  group.completions = completions;
  comm::Score score{finished_.step + 1, group.prompt.group, group.prompt.row};
  for (const comm::Completion& completion : completions) {
    score.completions.push_back(completion.ids);
    step_.position.tokens += std::ssize(group.prompt.ids) + std::ssize(completion.ids);
  }
  step_.times.rollout = now_ - phase_began_;
  ask(kTextWorker, std::move(score));
  return true;
}

bool Coordinator::on(const comm::Scored& scored) {
  const auto index = index_of(scored.group);
  if (!index) return false;
  comm::Group& group = step_.groups[*index];
  const size_t members = group.completions.size();
  const auto has_all = [&](const auto& scores) { return scores.size() == config_.rewards.size(); };
  if (members == 0 || !group.advantages.empty() || scored.completions.size() != members ||
      scored.rewards.size() != members || !std::ranges::all_of(scored.rewards, has_all) ||
      !answered(Phase::kSampling)) {
    return false;
  }
  std::vector<double> weights(config_.rewards.size());
  std::ranges::transform(config_.rewards, weights.begin(), &RewardConfig::weight);
  GroupText& text = step_.texts[*index] = {scored};
  for (const auto& scores : scored.rewards) {
    text.rewards.push_back(learner::combine(scores, weights));
  }
  group.advantages = learner::advantages(text.rewards);
  step_.times.reward += scored.seconds;
  if (owing_.empty()) train();
  return true;
}

void Coordinator::train() {
  enter(Phase::kTraining);
  std::vector<comm::Train> shares = learner::share_out(step_.groups, config_.learner);
  step_.learned.token_weight = shares.front().token_weight;
  step_.learned.loss_scale = finished_.scaler.scale;
  for (int64_t rank = 0; rank < config_.learner.ranks; ++rank) {
    shares[rank].loss_scale = step_.learned.loss_scale;
    ask(rank_name(rank), std::move(shares[rank]));
  }
}

bool Coordinator::on(const comm::Trained& trained) {
  if (!answered(Phase::kTraining)) return false;
  reports_[sender_] = trained;
  if (!owing_.empty()) return true;
  std::vector<comm::Trained> by_rank(config_.learner.ranks);
  for (int64_t rank = 0; rank < std::ssize(by_rank); ++rank)
    by_rank[rank] = reports_[rank_name(rank)];
  step_.times.learn = now_ - phase_began_;
  if (const auto update = decide_update(by_rank, config_, step_)) {
    enter(Phase::kUpdating);
    ask_ranks(config_.learner.ranks, *update);
  } else {
    publish();
  }
  return true;
}

bool Coordinator::on(const comm::Updated& /*updated*/) {
  if (!answered(Phase::kUpdating)) return false;
  if (!owing_.empty()) return true;
  step_.times.learn += now_ - phase_began_;
  publish();
  return true;
}

void Coordinator::enter(Phase phase) {
  phase_ = phase;
  phase_began_ = now_;
  owing_.clear();
}

void Coordinator::ask(std::string peer, comm::Message request) {
  owing_.insert(peer);
  actions_.messages.push_back({std::move(peer), std::move(request)});
}

void Coordinator::ask_ranks(int64_t count, const comm::Message& request) {
  for (int64_t rank = 0; rank < count; ++rank) ask(rank_name(rank), request);
}

bool Coordinator::answered(Phase phase) {
  return phase_ == phase && !owing_.extract(sender_).empty();
}

std::optional<size_t> Coordinator::index_of(int64_t group) const {
  if (phase_ != Phase::kSampling || group < finished_.groups || group >= step_.position.groups)
    return {};
  return group - finished_.groups;
}

}  // namespace cohort::run
