#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "comm/protocol/message.h"
#include "run/config/plan.h"
#include "run/config/step.h"
#include "run/coordinator/batches.h"
#include "run/coordinator/dispatcher.h"
#include "run/coordinator/evaluator.h"
#include "run/coordinator/loss_relay.h"
#include "run/coordinator/rank_replies.h"
#include "run/coordinator/step_trainer.h"
#include "run/coordinator/weight_syncs.h"

namespace cohort::run {

/// The schedule of a run, as a state machine that takes one message and returns Actions. It holds
/// no tensor, socket or clock: `now` is the caller's time in seconds. A rollout worker joins with
/// Hello and leaves with Lost. A Lost of the text worker means that a new one is ready, and knows
/// of no request.
///
/// The batch of step n may be sampled once version n − 1 − max_staleness of the weights is
/// published, and goes only to samplers that hold the published version. So no group is too stale.
///
/// A warm-up's steps come first. They take their batches ready-made, and publish nothing.
///
/// If a script leads the run, it pauses before the first step and after each step's last update.
/// There it takes one command at a time, and pauses again after each but go_on() and stop().
class Coordinator {
 public:
  /// Tells whether a step is the best so far, given the evaluation after it, if there was one.
  using IsBest = std::function<bool(const Step&, const std::optional<Evaluation>&)>;

  /// Where the run begins. The ranks already hold the weights of `position`.
  struct Start {
    Position position;
    std::vector<PrefetchedGroup> prefetched;  // from a checkpoint: sampled, but not yet trained on
    int64_t vocab_size = 0;
    /// Gives the folder in which the ranks are to write a step's shards.
    std::function<std::string(int64_t step)> saving_folder = [](int64_t) { return ""; };
    std::vector<comm::Prompt> eval_prompts;
    IsBest is_best;          // if set, each such step is saved
    std::string user_state;  // from a checkpoint
  };

  /// A step whose shards the ranks have written to its saving folder, or have tried to. The caller
  /// makes a checkpoint of it, and answers with end_save() or save_again().
  struct Saved {
    Position position;
    std::vector<PrefetchedGroup> prefetched;
    std::vector<std::string> checksums;  // by shard
    bool passed_probe = false;           // the weights gave finite logits on a few tokens
    bool is_last = false;                // the run ends with it
    std::optional<std::string> error;    // why a shard is missing
    std::string user_state;
  };

  /// The run waits for a command.
  struct Paused {
    std::optional<Evaluation> evaluation;  // that has just ended
  };

  /// What the caller is to do. It writes the first four fields to the run's files in this order.
  struct Actions {
    std::vector<EvaluatedRow> evaluated_rows;
    std::optional<Step> finished;
    std::optional<Evaluation> evaluated;  // after the finished step, or before the first step
    std::optional<Saved> saved;
    std::optional<Paused> paused;
    std::vector<comm::Envelope> messages;
    bool dismisses_sender = false;  // the message came from a worker, and was invalid
  };

  Coordinator(RunPlan plan, const Start& start);
  Coordinator(const Coordinator&) = delete;
  Coordinator& operator=(const Coordinator&) = delete;

  Actions start(double now);

  /// Throws RewardFailure if a reward's failure ends the run, and std::runtime_error if a rank or
  /// the text worker sent a message that is unexpected or malformed.
  Actions handle(const comm::Envelope& envelope, double now);

  /// Begins to end the run, by saving the last finished step. From here on only the ranks get
  /// requests. A step that has changed the weights is finished first, without its remaining updates
  /// if a rank fails. Other replicas stand in for ranks that are lost, and handle() throws if there
  /// is none. `saved_step` is the step of the newest checkpoint on the disk, or
  /// Config::first_step(). Updates that need a loss in Python are made only if it
  /// `has_text_worker`.
  Actions interrupt(double now, int64_t saved_step, bool has_text_worker = false);

  /// Has the ranks write the shards of Actions::saved once more.
  Actions save_again();
  /// Goes on from Actions::saved, whether or not it has become a checkpoint.
  Actions end_save();

  // The commands of a paused run.
  Actions go_on();
  /// Saves the step, and ends the run.
  Actions stop();
  Actions save_now();
  /// If it `is_recorded`, it adds to the step's own evaluation, unless the step has been saved.
  Actions evaluate(bool is_recorded);

  /// The step at which the run has paused. It has only its position once it has been saved.
  [[nodiscard]] const Step& step() const { return step_; }

  /// Leaves the time until `now` out of the step's timings.
  void skip_to(double now) { now_ = now; }

  [[nodiscard]] bool done() const { return phase_ == Phase::kDone; }

  /// The peers that the run is waiting for.
  [[nodiscard]] std::vector<std::string> awaited() const;

 private:
  /// What the learner is doing. Sampling and scoring go on beside any phase.
  enum class Phase : uint8_t {
    kPublishing,
    kSyncing,
    kEvaluating,
    kGathering,  // see gather_state_again()
    kPaused,
    kSaving,
    kAwaitingBatch,
    kTraining,
    kAwaitingUpdate,  // the gradient is ready, but the update must wait: see update_if_free()
    kUpdating,
    kDone
  };

  // The handlers of messages. Each returns false if its message does not fit the state.
  bool on(const std::string& sender, const comm::Hello& hello);
  bool on(const std::string& sender, const comm::Lost& lost);
  bool on(const std::string& sender, const comm::Published& published);
  bool on(const std::string& sender, const comm::Ready& ready) { return syncs_.on(sender, ready); }
  bool on(const std::string& sender, const comm::Synced& synced);
  bool on(const std::string& sender, const comm::Saved& saved);
  bool on(const std::string& sender, const comm::PromptsFetched& fetched);
  bool on(const std::string& sender, const comm::EvalPromptsFetched& fetched);
  bool on(const std::string& sender, const comm::ImagesEncoded& encoded);
  bool on(const std::string& sender, const comm::Sampled& sampled);
  bool on(const std::string& sender, const comm::SampleTurn& request);
  bool on(const std::string& sender, const comm::TurnSampled& sampled);
  bool on(const std::string& sender, const comm::Played& played);
  bool on(const std::string& sender, const comm::Capacity& capacity);
  bool on(const std::string& sender, const comm::Scored& scored);
  bool on(const std::string& sender, const comm::AdvantagesComputed& computed);
  bool on(const std::string& sender, const comm::DemonstrationsFetched& fetched);
  bool on(const std::string& sender, const comm::ComputeLoss& request);
  bool on(const std::string& sender, const comm::LossComputed& computed);
  bool on(const std::string& sender, const comm::StateGathered& gathered);
  bool on(const std::string& sender, const comm::Trained& trained);
  bool on(const std::string& sender, const comm::Updated& updated);
  static bool on(const std::string& /*sender*/, const auto& /*other*/) { return false; }
  void on_after_interrupt(const std::string& sender, const comm::Message& message);

  void lose_rank(const std::string& rank);
  void ask_text_worker_again();

  void begin_groups(const std::vector<comm::Prompt>& prompts);
  void replay_when_free();
  void fill(int64_t group, const std::vector<comm::Completion>& completions);
  void set_time(double now);
  Actions advance();
  void publish();
  void evaluate_if_due();
  void begin_evaluation(bool is_commanded, bool is_recorded);
  void end_evaluation();
  void pause_or_finish(std::optional<Evaluation> evaluation = {});
  void give_up_losses();
  void fetch_demonstrations();
  [[nodiscard]] bool awaits_demonstrations() const {
    return phase_ == Phase::kAwaitingBatch && finished_.step < 0;
  }
  void train_ahead();
  void begin_training();
  bool gather_state();
  void gather_state_again(std::function<void()> then);
  void update_if_free();
  void after_update();
  void finish_step_early();
  void finish_step(bool must_save = false);
  void save_or_continue(bool must_save = false);
  void save();
  void ask_to_save(int64_t shard);
  [[nodiscard]] bool ends() const {
    return interrupted_ || is_stopped_ || !plan_.trains() || finished_.step >= plan_.steps;
  }

  void enter(Phase phase);
  void ask_ranks(Phase phase, const comm::Message& request);
  bool take_reply(Phase phase, const std::string& sender, const comm::Message& reply);

  const RunPlan plan_;
  const RunPlan warmup_plan_;
  std::function<std::string(int64_t)> saving_folder_;
  IsBest is_best_;
  Actions actions_;
  Batches batches_;
  Evaluator evaluator_;
  Dispatcher dispatcher_;
  std::map<int64_t, comm::Prompt> playing_;  // the groups whose episodes have not yet ended
  std::set<int64_t> abandoned_;              // those of them that a lost text worker was playing
  LossRelay losses_;
  WeightSyncs syncs_;
  bool has_published_ = false;
  bool has_snapshot_ = false;  // the ranks keep a copy of the published version
  RankReplies replies_;
  std::set<std::string> lost_ranks_;
  Phase phase_ = Phase::kPublishing;
  Position finished_;           // after the last finished step
  std::string user_state_;      // after that step
  bool gathers_state_ = false;  // it awaits that of the step in progress
  std::function<void()> after_gathering_;
  int64_t saved_step_;                    // of the newest save, even if it failed
  Step step_;                             // the step in progress
  std::unique_ptr<StepTrainer> trainer_;  // set once that step's batch is scored
  comm::TokenIds probe_;  // some tokens of the last step, on which a save checks the weights
  std::optional<Evaluation> evaluation_;  // of the step in progress
  bool records_evaluation_ = false;
  bool awaits_go_on_ = false;
  bool is_stopped_ = false;
  bool interrupted_ = false;
  double now_ = 0;
};

}  // namespace cohort::run
