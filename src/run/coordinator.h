#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "comm/messages.h"
#include "run/config.h"
#include "run/step.h"

namespace cohort::run {

/// The schedule of a run, as a state machine from messages to messages. It holds no tensor, socket
/// or clock: `now` is the caller's time in seconds.
class Coordinator {
 public:
  /// To be carried out in this order.
  struct Actions {
    std::optional<Step> finished;
    std::optional<Position> saved;  // all shards of this step are in the saving folder
    std::vector<comm::Envelope> messages;
  };

  /// The ranks hold the weights of `start`, which needs no saving.
  Coordinator(Config config, const Position& start, std::string saving_folder);

  Actions start(double now);

  /// Throws std::runtime_error, naming the peer, for a message that is out of turn or misshapen.
  Actions handle(const comm::Envelope& envelope, double now);

  /// Saves the last finished step and ends. A step is waited for only once its update has begun.
  /// The text worker is asked for nothing more.
  Actions interrupt(double now);

  [[nodiscard]] bool done() const { return phase_ == Phase::kDone; }
  [[nodiscard]] int64_t saved_step() const { return saved_step_; }

  /// The peers that the run is waiting for, in words.
  [[nodiscard]] std::string awaited() const;

 private:
  enum class Phase : uint8_t {
    kPublishing,
    kSaving,
    kDrawing,
    kSampling,
    kTraining,
    kUpdating,
    kDone
  };

  // Each returns false if the message does not fit the state.
  bool on(const comm::Published& published);
  bool on(const comm::Saved& saved);
  bool on(const comm::Drawn& drawn);
  bool on(const comm::Sampled& sampled);
  bool on(const comm::Scored& scored);
  bool on(const comm::Trained& trained);
  bool on(const comm::Updated& updated);
  static bool on(const auto& /*other*/) { return false; }

  void publish();
  void save_or_go_on();
  void train();

  void enter(Phase phase);
  void ask(std::string peer, comm::Message request);
  void ask_ranks(int64_t count, const comm::Message& request);
  bool answered(Phase phase);
  [[nodiscard]] std::optional<size_t> index_of(int64_t group) const;

  Config config_;
  std::string saving_folder_;
  Phase phase_ = Phase::kPublishing;
  Position finished_;
  int64_t saved_step_;
  bool interrupted_ = false;
  Step step_;                                     // the one in progress
  std::multiset<std::string> owing_;              // a peer, once for each answer that it owes
  std::string sender_;                            // of the message in hand
  std::map<std::string, comm::Trained> reports_;  // by rank
  double now_ = 0;
  double step_began_ = 0;
  double phase_began_ = 0;
  Actions actions_;
};

}  // namespace cohort::run
