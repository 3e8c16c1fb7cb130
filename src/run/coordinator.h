#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "comm/messages.h"
#include "learner/packing.h"
#include "run/batches.h"
#include "run/config.h"
#include "run/dispatcher.h"
#include "run/evaluator.h"
#include "run/step.h"
#include "run/syncs.h"

namespace cohort::run {

/// The schedule of a run, as a state machine from messages to messages. It holds no tensor, socket
/// or clock: `now` is the caller's time in seconds. A worker comes with Hello and goes with Lost.
///
/// The batch of step n is released once version n − 1 − max_staleness is published, and goes only
/// to samplers that hold the published version. So no group is ever too old.
class Coordinator {
 public:
  /// The ranks hold the weights of `position`, which needs no saving.
  struct Start {
    Position position;
    std::vector<comm::Group> ahead;  // sampled, but not trained on
    int64_t vocab_size = 0;
    std::function<std::string(int64_t step)> saving_folder = [](int64_t) { return ""; };
    std::vector<comm::Prompt> eval_prompts;
  };

  struct Saved {
    Position position;
    std::vector<comm::Group> ahead;
    std::vector<std::string> checksums;  // by shard
    bool passed_probe = false;           // the weights gave finite logits on a few tokens
  };

  /// The records are to be written in this order.
  struct Actions {
    std::vector<EvaluatedRow> evaluated_rows;
    std::optional<Step> finished;
    std::optional<Evaluation> evaluated;  // after that step, or before the first
    std::optional<Saved> saved;           // all shards of this step are in the saving folder
    std::vector<comm::Envelope> messages;
    bool dismisses_sender = false;  // a worker whose message did not fit
  };

  Coordinator(Config config, const Start& start);
  Coordinator(const Coordinator&) = delete;
  Coordinator& operator=(const Coordinator&) = delete;

  Actions start(double now);

  /// Throws std::runtime_error, naming the peer, if a rank's or the text worker's message is out of
  /// turn or misshapen, and RewardFailure.
  Actions handle(const comm::Envelope& envelope, double now);

  /// Saves the last finished step and ends. A step is waited for only once its first update has
  /// begun; if a rank's Failure follows, its other updates are skipped. Only the ranks are asked
  /// for anything more. `saved_step` is that of the newest checkpoint on the disk, or 0.
  Actions interrupt(double now, int64_t saved_step);

  /// Counts the time until `now` towards no step.
  void skip_to(double now) { now_ = now; }

  [[nodiscard]] bool done() const { return phase_ == Phase::kDone; }

  /// The peers that the run is waiting for.
  [[nodiscard]] std::vector<std::string> awaited() const;

 private:
  /// What the learner is at. Sampling and scoring go on beside any of them.
  enum class Phase : uint8_t {
    kPublishing,
    kSyncing,
    kEvaluating,
    kSaving,
    kAwaitingBatch,
    kTraining,
    kAwaitingWorkers,  // until none needs the published version any more
    kUpdating,
    kDone
  };

  // Each returns false if the message does not fit the state.
  bool on(const comm::Hello& hello);
  bool on(const comm::Lost& lost);
  bool on(const comm::Published& published);
  bool on(const comm::Ready& ready) { return syncs_.on(sender_, ready); }
  bool on(const comm::Synced& synced);
  bool on(const comm::Saved& saved);
  bool on(const comm::Drawn& drawn);
  bool on(const comm::Sampled& sampled);
  bool on(const comm::Scored& scored);
  bool on(const comm::Trained& trained);
  bool on(const comm::Updated& updated);
  static bool on(const auto& /*other*/) { return false; }

  void set_time(double now);
  Actions advance();
  void train();
  void ask_for_gradient();
  void update_if_free();
  void after_update();
  void publish();
  void evaluate_if_due();
  void cut_step_short();
  void finish_step();
  void save_or_go_on();

  void enter(Phase phase);
  void ask(std::string rank, comm::Message request);
  void ask_ranks(int64_t count, const comm::Message& request);
  bool answered(Phase phase);

  Config config_;
  std::function<std::string(int64_t)> saving_folder_;
  Actions actions_;
  Batches batches_;
  Evaluator evaluator_;
  Dispatcher dispatcher_;
  Syncs syncs_;
  Phase phase_ = Phase::kPublishing;
  Position finished_;
  int64_t saved_step_;
  bool interrupted_ = false;
  Step step_;  // the one in progress
  learner::Shares shares_;
  int64_t gradients_ = 0;     // asked for in this step
  bool has_updated_ = false;  // in this step
  std::optional<comm::Update> update_;
  comm::TokenIds probe_;  // some tokens of the last step, on which a save tries the weights
  std::map<std::string, comm::Saved> save_reports_;      // by rank
  std::set<std::string> owing_;                          // ranks
  std::string sender_;                                   // of the message in hand
  std::map<std::string, comm::Trained> reports_;         // by rank
  std::map<std::string, comm::Updated> update_reports_;  // by rank
  std::map<std::string, comm::Offer> offers_;            // by rank
  double now_ = 0;
};

}  // namespace cohort::run
