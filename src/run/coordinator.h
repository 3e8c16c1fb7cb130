#pragma once

#include <optional>
#include <string>
#include <vector>

#include "comm/messages.h"
#include "run/config.h"
#include "run/step.h"

namespace cohort::run {

constexpr const char* kTextWorker = "text-worker";
constexpr const char* kRank = "rank-0";

/// The schedule of a run, as a state machine from messages to messages. It holds no tensor, socket
/// or clock: `now` is the caller's time in seconds.
class Coordinator {
 public:
  struct Actions {
    std::vector<comm::Envelope> messages;
    std::optional<Step> finished;
  };

  explicit Coordinator(Config config) : config_(std::move(config)) {}

  Actions start(double now);

  /// Throws std::runtime_error, naming the peer, for a message that is out of turn or misshapen.
  Actions handle(const comm::Envelope& envelope, double now);

  [[nodiscard]] bool done() const { return phase_ == Phase::kDone; }

  /// The peer that the run is waiting for.
  [[nodiscard]] std::string awaited() const;

 private:
  enum class Phase : uint8_t { kPublishing, kDrawing, kSampling, kTraining, kDone };

  // Each returns false if the message does not fit the state.
  bool on(const comm::Published& published);
  bool on(const comm::Drawn& drawn);
  bool on(const comm::Sampled& sampled);
  bool on(const comm::Scored& scored);
  bool on(const comm::Trained& trained);
  static bool on(const auto& /*other*/) { return false; }

  void send(std::string peer, comm::Message message);
  void enter(Phase phase);
  [[nodiscard]] std::optional<size_t> index_of(int64_t group) const;

  Config config_;
  Phase phase_ = Phase::kPublishing;
  Step step_;  // the one in progress
  int64_t unsampled_ = 0;
  int64_t unscored_ = 0;
  double now_ = 0;
  double step_began_ = 0;
  double phase_began_ = 0;
  Actions actions_;
};

}  // namespace cohort::run
