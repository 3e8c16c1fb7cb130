#include "run/coordinator/coordinator.h"

#include <fmt/format.h>
#include <algorithm>
#include <ranges>
#include <utility>

#include "comm/protocol/peer_names.h"
#include "learner/objective.h"
#include "learner/packing.h"
#include "run/coordinator/update.h"

namespace cohort::run {
namespace {

/// The end of a group's prompt, and the start of its first completion.
comm::TokenIds probe_of(const comm::Group& group) {
  constexpr int64_t kTokens = 32;  // of each
  const comm::TokenIds& prompt = group.prompt_of(group.completions.at(0));
  comm::TokenIds ids(prompt.end() - std::min(kTokens, std::ssize(prompt)), prompt.end());
  std::ranges::copy(std::views::take(group.completions.at(0).ids, kTokens),
                    std::back_inserter(ids));
  if (ids.size() < 2) ids.clear();  // an episode that failed at once leaves nothing to predict
  return ids;
}

comm::Group group_of(const comm::Demonstration& demonstration, int64_t number) {
  const comm::TokenIds& ids = demonstration.completion_ids;
  const comm::Completion completion{.ids = ids,
                                    .logprobs = std::vector<float>(ids.size()),
                                    .mask = demonstration.mask,
                                    .images = demonstration.images};
  return {{number, demonstration.row, demonstration.prompt_ids}, {completion}, {1}};
}

}  // namespace

Coordinator::Coordinator(RunPlan plan, const Start& start)
    : plan_(std::move(plan)),
      warmup_plan_(plan_warmup(plan_)),
      saving_folder_(start.saving_folder),
      is_best_(start.is_best),
      batches_(plan_, start.position.step < 0 ? Position() : start.position, start.prefetched,
               actions_.messages),
      evaluator_(plan_, start.eval_prompts, actions_.messages),
      dispatcher_(plan_.rollout, start.vocab_size, actions_.messages),
      losses_(actions_.messages),
      syncs_(plan_.rollout.sync, actions_.messages),
      finished_(start.position),
      user_state_(start.user_state),
      saved_step_(start.position.step),
      step_{start.position} {
  if (plan_.rollout.workers > 0) return;
  for (int64_t rank = 0; rank < plan_.learner.ranks; ++rank) {
    dispatcher_.join(comm::rank_name(rank));
  }
}

Coordinator::Actions Coordinator::start(double now) {
  now_ = now;
  if (!user_state_.empty())
    actions_.messages.push_back({comm::kTextWorker, comm::RestoreState{user_state_}});
  if (finished_.step < 0) {
    fetch_demonstrations();
  } else if (finished_.step < plan_.steps || plan_.caller.leads) {
    publish();
  } else {
    enter(Phase::kDone);
  }
  return advance();
}

Coordinator::Actions Coordinator::handle(const comm::Envelope& envelope, double now) {
  set_time(now);
  const std::string& sender = envelope.peer;
  const auto dispatch = [&](const auto& body) { return this->on(sender, body); };
  if (interrupted_) {
    on_after_interrupt(sender, envelope.message);
  } else if (!std::visit(dispatch, envelope.message)) {
    if (!comm::is_worker(sender)) {
      throw std::runtime_error(fmt::format("{} sent a {} message that does not fit the step.",
                                           sender, comm::name_of(envelope.message)));
    }
    actions_.dismisses_sender = true;
    on(sender, comm::Lost{});
  }
  return advance();
}

Coordinator::Actions Coordinator::interrupt(double now, int64_t saved_step, bool has_text_worker) {
  set_time(now);
  saved_step_ = saved_step;
  interrupted_ = true;
  actions_ = {};
  evaluation_.reset();
  const bool has_changed_weights = trainer_ && trainer_->has_changed_weights();
  if (phase_ <= Phase::kPaused) {
    finish_step();
  } else if (!has_changed_weights && (phase_ != Phase::kSaving || replies_.is_complete())) {
    save_or_continue();
  } else if (phase_ == Phase::kTraining && replies_.is_complete()) {
    finish_step_early();  // the last gradient itself was the error
  }
  if (!has_text_worker || !has_changed_weights) give_up_losses();
  return advance();
}

/// Replies still come for a step that was given up, so one that does not fit is no error.
void Coordinator::on_after_interrupt(const std::string& sender, const comm::Message& message) {
  if (const auto* trained = std::get_if<comm::Trained>(&message)) on(sender, *trained);
  if (const auto* updated = std::get_if<comm::Updated>(&message)) on(sender, *updated);
  if (const auto* saved = std::get_if<comm::Saved>(&message)) on(sender, *saved);
  if (std::holds_alternative<comm::Failure>(message) && phase_ == Phase::kTraining)
    finish_step_early();
  if (const auto* request = std::get_if<comm::ComputeLoss>(&message)) on(sender, *request);
  if (const auto* computed = std::get_if<comm::LossComputed>(&message)) on(sender, *computed);
  if (!std::holds_alternative<comm::Lost>(message)) return;
  if (sender == comm::kTextWorker) {
    give_up_losses();
  } else {
    lose_rank(sender);
  }
}

void Coordinator::give_up_losses() {
  if (!learner::loss_function_of(plan_.learner.grpo) || step_.is_warmup()) return;
  losses_.give_up();
  if (phase_ == Phase::kTraining) finish_step_early();
}

void Coordinator::lose_rank(const std::string& rank) {
  lost_ranks_.insert(rank);
  if (phase_ == Phase::kTraining) {
    finish_step_early();
  } else if (phase_ == Phase::kUpdating) {
    on(rank, comm::Updated{});  // an update needs no other rank
  } else if (const std::optional<int64_t> shard = replies_.give_up(rank)) {
    ask_to_save(*shard);
  }
}

std::vector<std::string> Coordinator::awaited() const {
  if (losses_.awaits_text_worker()) return {comm::kTextWorker};
  if (!replies_.is_complete() || interrupted_) return replies_.awaited();
  if (gathers_state_ || awaits_demonstrations()) return {comm::kTextWorker};
  if (!syncs_.is_quiet()) return syncs_.awaited();
  if (batches_.awaits_text_worker() || evaluator_.awaits_text_worker()) return {comm::kTextWorker};
  std::vector<std::string> samplers = dispatcher_.busy_samplers();
  if (samplers.empty() && !playing_.empty()) return {comm::kTextWorker};
  return samplers;
}

void Coordinator::set_time(double now) {
  const double elapsed = now - std::exchange(now_, now);
  Times& times = step_.times;
  if (phase_ >= Phase::kEvaluating && phase_ <= Phase::kSaving) return;
  times.step += elapsed;
  if (phase_ == Phase::kPublishing || phase_ == Phase::kSyncing) {
    times.sync += elapsed;
    return;
  }
  if (phase_ == Phase::kTraining || phase_ == Phase::kUpdating) times.learn += elapsed;
  if (phase_ == Phase::kAwaitingBatch && batches_.awaits_only_rewards())
    times.reward_wait += elapsed;
  if (dispatcher_.is_busy() || !playing_.empty()) times.rollout += elapsed;
}

/// Leaves each phase whose wait is over, hands out work, and returns all that is to be done.
Coordinator::Actions Coordinator::advance() {
  if (phase_ == Phase::kSyncing && syncs_.is_quiet()) evaluate_if_due();
  if (phase_ == Phase::kEvaluating) {
    actions_.evaluated_rows = evaluator_.take_rows();
    if (!records_evaluation_) actions_.evaluated_rows.clear();
    begin_groups(evaluator_.release(dispatcher_.eval_window()));
    if (evaluator_.is_done()) end_evaluation();
  }
  if (phase_ == Phase::kAwaitingBatch && finished_.step >= 0 &&
      batches_.is_scored(finished_.step + 1)) {
    batches_.copy_oldest(step_);
    begin_training();
  }
  if (phase_ == Phase::kAwaitingBatch && plan_.trains_ahead && !interrupted_) train_ahead();
  if (phase_ == Phase::kAwaitingUpdate) update_if_free();
  if (!interrupted_) {
    replay_when_free();
    dispatcher_.hand_out(now_);
  }
  return std::exchange(actions_, {});
}

// Workers that come and go.

bool Coordinator::on(const std::string& sender, const comm::Hello& /*hello*/) {
  if (!comm::is_worker(sender)) return false;
  dispatcher_.join(sender);
  syncs_.join(sender);
  return true;
}

bool Coordinator::on(const std::string& sender, const comm::Lost& /*lost*/) {
  if (sender == comm::kTextWorker) {
    ask_text_worker_again();
    return true;
  }
  dispatcher_.lose(sender);
  syncs_.lose(sender);
  return comm::is_worker(sender);
}

void Coordinator::ask_text_worker_again() {
  losses_.ask_again();
  if (awaits_demonstrations()) fetch_demonstrations();
  for (const int64_t group : std::views::keys(playing_)) abandoned_.insert(group);
  for (const auto& unscored : {batches_.ask_again(), evaluator_.ask_again()}) {
    for (const comm::Group& group : unscored) {
      if (plan_.episodes.is_on()) {
        begin_groups({group.prompt});  // the new one does not have its episodes
      } else {
        fill(group.prompt.group, group.completions);
      }
    }
  }
}

/// A turn of an abandoned episode must not reach the episode that takes its place.
void Coordinator::replay_when_free() {
  for (const int64_t group : std::set(abandoned_)) {
    if (dispatcher_.owes_turn(group)) continue;
    abandoned_.erase(group);
    dispatcher_.end({group}, now_);
    begin_groups({playing_.at(group)});
  }
}

// Sampling and scoring.

bool Coordinator::on(const std::string& sender, const comm::PromptsFetched& fetched) {
  const auto prompts = sender == comm::kTextWorker ? batches_.on(fetched) : std::nullopt;
  if (prompts) begin_groups(*prompts);
  return prompts.has_value();
}

bool Coordinator::on(const std::string& sender, const comm::EvalPromptsFetched& fetched) {
  return sender == comm::kTextWorker && evaluator_.on(fetched);
}

bool Coordinator::on(const std::string& sender, const comm::ImagesEncoded& encoded) {
  if (sender != comm::kTextWorker) return false;
  if (comm::is_eval(encoded.group)) return evaluator_.on(encoded);
  const auto prompts = batches_.on(encoded);
  if (prompts) begin_groups(*prompts);
  return prompts.has_value();
}

bool Coordinator::on(const std::string& sender, const comm::Sampled& sampled) {
  const comm::Group& group = sampled.group;
  if (!dispatcher_.take_back(sender, group, now_)) return false;
  fill(group.prompt.group, group.completions);
  return true;
}

bool Coordinator::on(const std::string& sender, const comm::SampleTurn& request) {
  if (sender != comm::kTextWorker || !playing_.contains(request.prompt.group)) return false;
  dispatcher_.add(request);
  return true;
}

bool Coordinator::on(const std::string& sender, const comm::TurnSampled& sampled) {
  if (!dispatcher_.take_back(sender, sampled)) return false;
  if (!abandoned_.contains(sampled.group))
    actions_.messages.push_back({comm::kTextWorker, sampled});
  return true;
}

bool Coordinator::on(const std::string& sender, const comm::Played& played) {
  if (sender != comm::kTextWorker || playing_.erase(played.group) == 0) return false;
  dispatcher_.end(played, now_);
  fill(played.group, played.completions);
  return true;
}

void Coordinator::begin_groups(const std::vector<comm::Prompt>& prompts) {
  if (!plan_.episodes.is_on()) {
    dispatcher_.add(prompts);
    return;
  }
  for (const comm::Prompt& prompt : prompts) {
    playing_[prompt.group] = prompt;
    const int32_t members = plan_.rollout.num_generations_for(prompt);
    actions_.messages.push_back({comm::kTextWorker, comm::Play{prompt.group, prompt.row, members}});
  }
}

void Coordinator::fill(int64_t group, const std::vector<comm::Completion>& completions) {
  if (comm::is_eval(group)) {
    evaluator_.fill(group, completions);
  } else {
    batches_.fill(group, completions);
  }
}

bool Coordinator::on(const std::string& sender, const comm::Capacity& capacity) {
  return dispatcher_.set_capacity(sender, capacity.sequences);
}

bool Coordinator::on(const std::string& sender, const comm::Scored& scored) {
  if (sender != comm::kTextWorker) return false;
  return comm::is_eval(scored.group) ? evaluator_.on(scored) : batches_.on(scored);
}

bool Coordinator::on(const std::string& sender, const comm::AdvantagesComputed& computed) {
  return sender == comm::kTextWorker && batches_.on(computed);
}

// The warm-up's batches.

void Coordinator::fetch_demonstrations() {
  enter(Phase::kAwaitingBatch);
  actions_.messages.push_back(
      {comm::kTextWorker, comm::FetchDemonstrations{finished_.cursor, plan_.warmup.rows_per_step}});
}

bool Coordinator::on(const std::string& sender, const comm::DemonstrationsFetched& fetched) {
  if (sender != comm::kTextWorker || !awaits_demonstrations() || fetched.demonstrations.empty())
    return false;
  step_.demonstrations = fetched.demonstrations;
  for (const comm::Demonstration& each : fetched.demonstrations)
    step_.groups.push_back(group_of(each, std::ssize(step_.groups)));
  step_.position.cursor = fetched.cursor;
  step_.position.groups += plan_.warmup.rows_per_step;
  begin_training();
  return true;
}

void Coordinator::train_ahead() {
  std::vector<comm::Group> scored = batches_.take_scored();
  if (scored.empty()) return;
  learner::Shares shares =
      learner::split_batch(std::move(scored), plan_.learner, plan_.rollout.max_completion_length);
  actions_.messages.push_back(
      {comm::rank_name(0), comm::TrainAhead{std::move(shares.minibatches[0][0].groups)}});
}

// Training. The phases below are reached only while `trainer_` is set.

void Coordinator::begin_training() {
  ++step_.position.step;
  trainer_ = std::make_unique<StepTrainer>(step_.is_warmup() ? warmup_plan_ : plan_, step_,
                                           actions_.messages);
  ask_ranks(Phase::kTraining, trainer_->next_gradient());
}

bool Coordinator::on(const std::string& sender, const comm::ComputeLoss& request) {
  return losses_.on(sender, request, step_.position.step);
}

bool Coordinator::on(const std::string& sender, const comm::LossComputed& computed) {
  return sender == comm::kTextWorker && losses_.on(computed);
}

bool Coordinator::on(const std::string& sender, const comm::Trained& trained) {
  if (!take_reply(Phase::kTraining, sender, trained)) return false;
  if (!replies_.is_complete()) return true;
  trainer_->add_gradient(replies_.all<comm::Trained>());
  enter(Phase::kAwaitingUpdate);
  return true;
}

/// Returns whether the step has its state. It gets that before it changes a weight, so that it can
/// be saved without the text worker. At staleness 1, and wherever scoring changes the state, that
/// covers all the batches ahead too.
bool Coordinator::gather_state() {
  if (!plan_.keeps_state || !step_.user_state.empty()) return true;
  if ((plan_.rollout.max_staleness == 1 || plan_.scores_in_order) && !batches_.are_all_scored())
    return false;
  if (std::exchange(gathers_state_, true)) return false;
  comm::GatherState request{step_.position.step, step_.position.cursor};
  for (const auto* groups : {&step_.scored_groups, &step_.replaced}) {
    for (const ScoredGroup& group : *groups) {
      request.groups.push_back(group.scored.group);
      request.rewards.push_back(group.rewards);
    }
  }
  actions_.messages.push_back({comm::kTextWorker, std::move(request)});
  return false;
}

bool Coordinator::on(const std::string& sender, const comm::StateGathered& gathered) {
  if (sender != comm::kTextWorker || !std::exchange(gathers_state_, false)) return false;
  step_.user_state = gathered.state;
  if (phase_ == Phase::kGathering) std::exchange(after_gathering_, {})();
  return true;
}

/// A script's callbacks may change its rewards and environments during any pause. So their state is
/// taken anew after one, and no RestoreState is on its way when one begins.
void Coordinator::gather_state_again(std::function<void()> then) {
  if (!plan_.scores_in_order) {
    then();
    return;
  }
  enter(Phase::kGathering);
  gathers_state_ = true;
  after_gathering_ = std::move(then);
  actions_.messages.push_back(
      {comm::kTextWorker, comm::GatherState{step_.position.step, step_.position.cursor}});
}

void Coordinator::update_if_free() {
  const bool is_sampling = !interrupted_ && !step_.is_warmup();
  if (is_sampling && !gather_state()) return;
  // Workers can fetch the published version until the next replaces it. But without a snapshot they
  // fetch the very weights that an update changes.
  if ((trainer_->is_at_last_update() || !has_snapshot_) && is_sampling) {
    // At staleness 1, delay the step's last update until the next batch is sampled, so that an
    // interrupt can still save the previous step with its prefetched batch.
    if (plan_.rollout.max_staleness == 1 && !batches_.is_sampled(step_.position.step + 1)) return;
    syncs_.pause();
    if (!syncs_.is_quiet()) return;
  }
  if (const auto update = trainer_->begin_update()) {
    ask_ranks(Phase::kUpdating, *update);
  } else {
    after_update();
  }
}

bool Coordinator::on(const std::string& sender, const comm::Updated& updated) {
  if (!take_reply(Phase::kUpdating, sender, updated)) return false;
  if (!replies_.is_complete()) return true;
  trainer_->add_update(replies_.all<comm::Updated>());
  after_update();
  return true;
}

void Coordinator::after_update() {
  if (!lost_ranks_.empty() || losses_.has_given_up()) {
    finish_step_early();
  } else if (!trainer_->is_at_last_update()) {
    ask_ranks(Phase::kTraining, trainer_->next_gradient());
  } else if (interrupted_ || step_.is_warmup()) {
    finish_step();
  } else {
    publish();
  }
}

/// Some of the step's updates are in the weights, so it can be neither undone nor taken again.
void Coordinator::finish_step_early() {
  trainer_->skip_remaining_updates();
  finish_step();
}

// Bringing the new weights to the samplers.

void Coordinator::publish() {
  has_published_ = true;
  dispatcher_.publish(step_.position.step, now_);
  // At staleness 1, a worker that replaces a lost one may need this version between two updates.
  has_snapshot_ = syncs_.wants_deltas() ||
                  (plan_.rollout.max_staleness == 1 && plan_.learner.grpo.updates_per_step() > 1);
  ask_ranks(Phase::kPublishing, comm::Publish{step_.position.step, has_snapshot_});
}

bool Coordinator::on(const std::string& sender, const comm::Published& published) {
  if (published.version != step_.position.step) return false;
  if (!take_reply(Phase::kPublishing, sender, published)) return false;
  step_.sync_bytes += published.bytes;
  if (plan_.rollout.workers == 0) dispatcher_.confirm(sender);
  if (!replies_.is_complete()) return true;
  std::vector<comm::ShardManifest> shards;
  for (const comm::Published& reply : replies_.all<comm::Published>()) {
    if (reply.shard_manifest) shards.push_back(*reply.shard_manifest);
  }
  enter(Phase::kSyncing);
  syncs_.begin(published.version, shards);
  return true;
}

bool Coordinator::on(const std::string& sender, const comm::Synced& synced) {
  if (!syncs_.on(sender, synced)) return false;
  if (phase_ == Phase::kSyncing) step_.sync_bytes += synced.bytes;
  if (comm::is_worker(sender)) dispatcher_.confirm(sender);
  return true;
}

// Evaluating and saving, at the end of a step.

void Coordinator::evaluate_if_due() {
  syncs_.resume();
  const int64_t step = step_.position.step;
  const bool is_resumed = step > 0 && step == finished_.step;
  if (!is_resumed && evaluator_.is_due(step)) {
    begin_evaluation(/*is_commanded=*/false, /*is_recorded=*/true);
  } else {
    pause_or_finish();
  }
}

void Coordinator::begin_evaluation(bool is_commanded, bool is_recorded) {
  records_evaluation_ =
      is_recorded && (step_.position.step > finished_.step || finished_.step == 0);
  gather_state_again([this, is_commanded] {
    enter(Phase::kEvaluating);
    evaluator_.begin(step_.position.step, is_commanded);
  });
}

void Coordinator::end_evaluation() {
  Evaluation evaluation = evaluator_.take();
  if (plan_.scores_in_order) actions_.messages.push_back({comm::kTextWorker, comm::RestoreState{}});
  if (records_evaluation_) {
    if (!evaluation_) evaluation_ = {evaluation.step};
    evaluation_->completions.add(evaluation.completions);
    std::ranges::copy(evaluation.scored_groups, std::back_inserter(evaluation_->scored_groups));
  }
  pause_or_finish(std::move(evaluation));
}

void Coordinator::pause_or_finish(std::optional<Evaluation> evaluation) {
  if (!plan_.caller.leads || interrupted_) {
    finish_step();
    return;
  }
  gather_state_again([this, evaluation = std::move(evaluation)] {
    enter(Phase::kPaused);
    awaits_go_on_ = true;
    actions_.paused = Paused{evaluation};
  });
}

Coordinator::Actions Coordinator::go_on() {
  awaits_go_on_ = false;
  gather_state_again([this] { finish_step(); });
  return advance();
}

Coordinator::Actions Coordinator::stop() {
  is_stopped_ = true;
  return go_on();
}

Coordinator::Actions Coordinator::save_now() {
  gather_state_again([this] { finish_step(/*must_save=*/true); });
  return advance();
}

Coordinator::Actions Coordinator::evaluate(bool is_recorded) {
  begin_evaluation(/*is_commanded=*/true, is_recorded);
  return advance();
}

void Coordinator::finish_step(bool must_save) {
  actions_.evaluated = std::exchange(evaluation_, {});
  if (step_.position.step > finished_.step) {
    if (!step_.is_warmup()) {
      must_save |= is_best_ && is_best_(step_, actions_.evaluated);
      batches_.pop();
    }
    probe_ = probe_of(step_.groups.at(0));
    finished_ = step_.position;
    user_state_ = step_.user_state;
    if (finished_.step == 0) {  // the warm-up has ended
      finished_ = {.scaler = first_position(plan_).scaler};
      must_save = true;
    }
    actions_.finished = std::move(step_);
  }
  save_or_continue(must_save);
}

void Coordinator::save_or_continue(bool must_save) {
  trainer_.reset();
  step_ = {finished_};
  const int64_t every = plan_.checkpoint.every;
  const bool is_due = ends() || must_save || (every > 0 && finished_.step % every == 0);
  if (finished_.step > saved_step_ && is_due) {
    save();
  } else if (awaits_go_on_ && !interrupted_) {
    pause_or_finish();
  } else if (ends()) {
    enter(Phase::kDone);
  } else if (finished_.step < 0) {
    fetch_demonstrations();
  } else if (!has_published_) {
    publish();
  } else {
    enter(Phase::kAwaitingBatch);
    // At staleness 1 the last checkpoint holds a batch too, so that a longer run repeats exactly.
    const int64_t staleness = plan_.rollout.max_staleness;
    batches_.release(
        std::min(finished_.step + 1 + staleness, plan_.steps + (staleness == 1 ? 1 : 0)));
  }
}

void Coordinator::save() {
  enter(Phase::kSaving);
  for (int64_t shard = 0; shard < plan_.learner.shards(); ++shard) ask_to_save(shard);
}

/// Asks the first replica that still has the shard.
void Coordinator::ask_to_save(int64_t shard) {
  for (int64_t index = shard; index < plan_.learner.ranks; index += plan_.learner.shards()) {
    const std::string rank = comm::rank_name(index);
    if (lost_ranks_.contains(rank)) continue;
    // After an interrupt the ranks may be inside a collective call, and so cannot run a probe.
    actions_.messages.push_back({rank, comm::Save{saving_folder_(finished_.step), finished_.step,
                                                  interrupted_ ? comm::TokenIds() : probe_}});
    replies_.expect(rank, shard);
    return;
  }
  throw std::runtime_error(fmt::format("No rank is left that holds shard {}.", shard));
}

bool Coordinator::on(const std::string& sender, const comm::Saved& saved) {
  if (!take_reply(Phase::kSaving, sender, saved)) return false;
  if (!replies_.is_complete()) return true;
  Saved whole{finished_, batches_.sampled_groups(plan_.rollout.max_staleness)};
  whole.is_last = ends();
  whole.user_state = user_state_;
  for (const comm::Saved& reply : replies_.all<comm::Saved>()) {
    whole.checksums.push_back(reply.checksum);
    whole.passed_probe |= reply.passed_probe;
    if (reply.error) whole.error = reply.error;
  }
  actions_.saved = std::move(whole);
  return true;
}

Coordinator::Actions Coordinator::save_again() {
  save();
  return advance();
}

Coordinator::Actions Coordinator::end_save() {
  saved_step_ = finished_.step;
  save_or_continue();
  return advance();
}

// Phases.

void Coordinator::enter(Phase phase) {
  phase_ = phase;
  replies_ = RankReplies();
}

/// Enters a phase that lasts until the ranks have replied to `request`.
void Coordinator::ask_ranks(Phase phase, const comm::Message& request) {
  enter(phase);
  for (int64_t index = 0; index < plan_.learner.ranks; ++index) {
    const std::string rank = comm::rank_name(index);
    if (lost_ranks_.contains(rank)) continue;
    actions_.messages.push_back({rank, request});
    replies_.expect(rank, index);
  }
}

bool Coordinator::take_reply(Phase phase, const std::string& sender, const comm::Message& reply) {
  return phase_ == phase && replies_.add(sender, reply);
}

}  // namespace cohort::run
