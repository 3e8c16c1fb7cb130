#include "run/coordinator.h"

#include <fmt/format.h>
#include <algorithm>
#include <ranges>
#include <utility>

#include "run/peer_names.h"
#include "run/update.h"

namespace cohort::run {
namespace {

template <typename Answer>
std::vector<Answer> in_rank_order(std::map<std::string, Answer> answers) {
  std::vector<Answer> ordered(answers.size());
  for (int64_t rank = 0; rank < std::ssize(ordered); ++rank) {
    ordered[rank] = std::move(answers.at(rank_name(rank)));
  }
  return ordered;
}

comm::TokenIds probe_of(const comm::Group& group) {
  constexpr int64_t kTokens = 32;  // of each
  const comm::TokenIds& prompt = group.prompt.ids;
  comm::TokenIds ids(prompt.end() - std::min(kTokens, std::ssize(prompt)), prompt.end());
  std::ranges::copy(std::views::take(group.completions.at(0).ids, kTokens),
                    std::back_inserter(ids));
  return ids;
}

}  // namespace

Coordinator::Coordinator(Config config, const Start& start)
    : config_(std::move(config)),
      saving_folder_(start.saving_folder),
      batches_(config_, start.position, start.ahead, actions_.messages),
      evaluator_(config_, start.eval_prompts, actions_.messages),
      dispatcher_(config_.rollout, start.vocab_size, actions_.messages),
      syncs_(config_.rollout.sync, actions_.messages),
      finished_(start.position),
      saved_step_(start.position.step),
      step_{start.position} {
  for (int64_t rank = 0; rank < config_.learner.ranks && config_.rollout.workers == 0; ++rank) {
    dispatcher_.join(rank_name(rank));
  }
}

Coordinator::Actions Coordinator::start(double now) {
  now_ = now;
  finished_.step < config_.steps || finished_.step == 0 ? publish() : enter(Phase::kDone);
  return advance();
}

Coordinator::Actions Coordinator::handle(const comm::Envelope& envelope, double now) {
  set_time(now);
  sender_ = envelope.peer;
  if (interrupted_) {  // answers still come for a step that was given up
    if (const auto* trained = std::get_if<comm::Trained>(&envelope.message)) on(*trained);
    if (const auto* updated = std::get_if<comm::Updated>(&envelope.message)) on(*updated);
    if (const auto* saved = std::get_if<comm::Saved>(&envelope.message)) on(*saved);
    if (std::holds_alternative<comm::Failure>(envelope.message) && phase_ == Phase::kTraining)
      cut_step_short();
  } else if (!std::visit([this](const auto& body) { return this->on(body); }, envelope.message)) {
    if (!is_worker(sender_)) {
      throw std::runtime_error(fmt::format("{} sent a {} message that does not fit the step.",
                                           sender_, comm::name_of(envelope.message)));
    }
    actions_.dismisses_sender = true;
    on(comm::Lost{});
  }
  return advance();
}

Coordinator::Actions Coordinator::interrupt(double now, int64_t saved_step) {
  set_time(now);
  saved_step_ = saved_step;
  interrupted_ = true;
  actions_ = {};
  if (phase_ == Phase::kPublishing || phase_ == Phase::kSyncing || phase_ == Phase::kEvaluating) {
    finish_step();
  } else if (!has_updated_ && phase_ != Phase::kSaving) {
    save_or_go_on();
  } else if (phase_ == Phase::kTraining && owing_.empty()) {
    cut_step_short();
  }
  return advance();
}

std::vector<std::string> Coordinator::awaited() const {
  if (!owing_.empty() || interrupted_) return {owing_.begin(), owing_.end()};
  if (!syncs_.is_quiet()) return syncs_.awaited();
  if (batches_.awaits_text_worker() || evaluator_.awaits_text_worker()) return {kTextWorker};
  return dispatcher_.busy_samplers();
}

void Coordinator::set_time(double now) {
  const double elapsed = now - std::exchange(now_, now);
  Times& times = step_.times;
  if (phase_ == Phase::kEvaluating || phase_ == Phase::kSaving) return;
  times.step += elapsed;
  if (phase_ == Phase::kPublishing || phase_ == Phase::kSyncing) {
    times.sync += elapsed;
    return;
  }
  if (phase_ == Phase::kTraining || phase_ == Phase::kUpdating) times.learn += elapsed;
  if (dispatcher_.is_busy()) times.rollout += elapsed;
}

Coordinator::Actions Coordinator::advance() {
  if (phase_ == Phase::kSyncing && syncs_.is_quiet()) evaluate_if_due();
  if (phase_ == Phase::kEvaluating) {
    actions_.evaluated_rows = evaluator_.take_rows();
    dispatcher_.add(evaluator_.release(dispatcher_.eval_window()));
    if (evaluator_.is_done()) {
      actions_.evaluated = evaluator_.take();
      finish_step();
    }
  }
  if (phase_ == Phase::kAwaitingBatch && batches_.is_scored(finished_.step + 1)) train();
  if (phase_ == Phase::kAwaitingWorkers) update_if_free();
  if (!interrupted_) dispatcher_.hand_out();
  return std::exchange(actions_, {});
}

bool Coordinator::on(const comm::Hello& /*hello*/) {
  if (!is_worker(sender_)) return false;
  dispatcher_.join(sender_);
  syncs_.join(sender_);
  return true;
}

bool Coordinator::on(const comm::Lost& /*lost*/) {
  dispatcher_.lose(sender_);
  syncs_.lose(sender_);
  return is_worker(sender_);
}

void Coordinator::publish() {
  enter(Phase::kPublishing);
  dispatcher_.publish(step_.position.step);
  ask_ranks(config_.learner.ranks, comm::Publish{step_.position.step, syncs_.wants_deltas()});
}

bool Coordinator::on(const comm::Published& published) {
  if (published.version != step_.position.step || !answered(Phase::kPublishing)) return false;
  step_.sync_bytes += published.bytes;
  if (published.offer) offers_[sender_] = *published.offer;
  if (config_.rollout.workers == 0) dispatcher_.confirm(sender_);
  if (!owing_.empty()) return true;
  enter(Phase::kSyncing);
  syncs_.begin(published.version, in_rank_order(std::exchange(offers_, {})));
  return true;
}

bool Coordinator::on(const comm::Synced& synced) {
  if (!syncs_.on(sender_, synced)) return false;
  if (phase_ == Phase::kSyncing) step_.sync_bytes += synced.bytes;
  if (is_worker(sender_)) dispatcher_.confirm(sender_);
  return true;
}

void Coordinator::evaluate_if_due() {
  syncs_.resume();
  const int64_t step = step_.position.step;
  const bool is_resumed = step > 0 && step == finished_.step;
  if (is_resumed || !evaluator_.is_due(step)) return finish_step();
  enter(Phase::kEvaluating);
  evaluator_.begin(step);
}

void Coordinator::cut_step_short() {
  // Some of its updates are in the weights, so it cannot be taken again. The rest count as skipped.
  const int64_t made = step_.position.updates - finished_.updates;
  step_.position.skipped_updates =
      finished_.skipped_updates + config_.learner.grpo.updates_per_step() - made;
  finish_step();
}

void Coordinator::finish_step() {
  if (step_.position.step > finished_.step) {
    probe_ = probe_of(step_.groups.at(0));
    finished_ = step_.position;
    batches_.pop();
    actions_.finished = std::move(step_);
  }
  has_updated_ = false;
  save_or_go_on();
}

void Coordinator::save_or_go_on() {
  step_ = {finished_};
  const int64_t every = config_.checkpoint.every;
  const bool ends = interrupted_ || finished_.step >= config_.steps;
  if (finished_.step > saved_step_ && (ends || (every > 0 && finished_.step % every == 0))) {
    enter(Phase::kSaving);
    // After an interrupt the ranks may be inside a collective call, and so cannot run a probe.
    const comm::Save request{saving_folder_(finished_.step), finished_.step,
                             interrupted_ ? comm::TokenIds() : probe_};
    ask_ranks(config_.learner.shards(), request);  // the first replica
  } else if (ends) {
    enter(Phase::kDone);
  } else {
    enter(Phase::kAwaitingBatch);
    // At staleness 1 the last checkpoint holds a batch too, so that a longer run repeats exactly.
    const int64_t staleness = config_.rollout.max_staleness;
    batches_.release(
        std::min(finished_.step + 1 + staleness, config_.steps + (staleness == 1 ? 1 : 0)));
  }
}

bool Coordinator::on(const comm::Saved& saved) {
  if (!answered(Phase::kSaving)) return false;
  save_reports_[sender_] = saved;
  if (!owing_.empty()) return true;
  actions_.saved = {finished_, batches_.sampled_groups(config_.rollout.max_staleness)};
  for (const comm::Saved& report : in_rank_order(save_reports_)) {
    actions_.saved->checksums.push_back(report.checksum);
    actions_.saved->passed_probe |= report.passed_probe;
  }
  saved_step_ = finished_.step;
  save_or_go_on();
  return true;
}

bool Coordinator::on(const comm::Drawn& drawn) {
  const auto prompts = sender_ == kTextWorker ? batches_.on(drawn) : std::nullopt;
  if (prompts) dispatcher_.add(*prompts);
  return prompts.has_value();
}

bool Coordinator::on(const comm::Sampled& sampled) {
  if (!dispatcher_.take_back(sender_, sampled.group)) return false;
  const auto& [prompt, completions, advantages] = sampled.group;
  prompt.is_eval() ? evaluator_.fill(prompt.group, completions)
                   : batches_.fill(prompt.group, completions);
  return true;
}

bool Coordinator::on(const comm::Scored& scored) {
  return sender_ == kTextWorker && (scored.group < 0 ? evaluator_.on(scored) : batches_.on(scored));
}

void Coordinator::train() {
  batches_.copy_oldest(step_);
  ++step_.position.step;
  shares_ =
      learner::share_out(step_.groups, config_.learner, config_.rollout.max_completion_length);
  step_.learned = {.loss_tokens = shares_.loss_tokens,
                   .token_weight = shares_.minibatches[0][0].token_weight,
                   .loss_scale = finished_.scaler.scale};
  for (const auto& minibatch : std::span(shares_.minibatches).subspan(1)) {
    for (int64_t rank = 0; rank < config_.learner.ranks; ++rank) {
      actions_.messages.push_back({rank_name(rank), comm::Observe{minibatch[rank]}});
    }
  }
  gradients_ = 0;
  ask_for_gradient();
}

void Coordinator::ask_for_gradient() {
  enter(Phase::kTraining);
  for (int64_t rank = 0; rank < config_.learner.ranks; ++rank) {
    comm::Train request = shares_.minibatches[gradients_ % shares_.minibatches.size()][rank];
    request.loss_scale = step_.position.scaler.scale;
    request.is_first = gradients_ == 0;
    ask(rank_name(rank), std::move(request));
  }
  ++gradients_;
}

bool Coordinator::on(const comm::Trained& trained) {
  if (!answered(Phase::kTraining)) return false;
  reports_[sender_] = trained;
  if (!owing_.empty()) return true;
  update_ = decide_update(in_rank_order(reports_), config_, step_);
  enter(Phase::kAwaitingWorkers);
  return true;
}

void Coordinator::update_if_free() {
  if (gradients_ == config_.learner.grpo.updates_per_step() && !interrupted_) {
    // Until a lone update, an interrupt can still save the step before, whose batch ahead is whole.
    if (config_.rollout.max_staleness == 1 && !batches_.is_sampled(step_.position.step + 1)) return;
    syncs_.pause();
    if (!syncs_.is_quiet()) return;
  }
  const std::optional<comm::Update> update = update_;
  if (!update) return after_update();
  has_updated_ = true;
  enter(Phase::kUpdating);
  ask_ranks(config_.learner.ranks, *update);
}

bool Coordinator::on(const comm::Updated& updated) {
  if (!answered(Phase::kUpdating)) return false;
  update_reports_[sender_] = updated;
  if (!owing_.empty()) return true;
  record_update(in_rank_order(update_reports_), step_);
  after_update();
  return true;
}

void Coordinator::after_update() {
  if (gradients_ < config_.learner.grpo.updates_per_step()) return ask_for_gradient();
  interrupted_ ? finish_step() : publish();
}

void Coordinator::enter(Phase phase) {
  phase_ = phase;
  owing_.clear();
}

void Coordinator::ask(std::string rank, comm::Message request) {
  owing_.insert(rank);
  actions_.messages.push_back({std::move(rank), std::move(request)});
}

void Coordinator::ask_ranks(int64_t count, const comm::Message& request) {
  for (int64_t rank = 0; rank < count; ++rank) ask(rank_name(rank), request);
}

bool Coordinator::answered(Phase phase) { return phase_ == phase && owing_.erase(sender_) > 0; }

}  // namespace cohort::run
