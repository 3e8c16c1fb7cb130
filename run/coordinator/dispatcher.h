#pragma once

#include <map>
#include <set>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "comm/protocol/message.h"
#include "rollout/options.h"
#include "run/coordinator/throughput.h"

namespace cohort::run {

/// Decides which sampler (a rollout worker, or a rank in a run without workers) samples which group
/// of completions.
///
/// Prompts wait here, in the order of their group numbers, until a sampler has room. The oldest
/// goes to the sampler that would finish it soonest, going by the groups it has and its measured
/// speed. But it waits on if even that one would finish later than all samplers together could, so
/// that a slow sampler takes only what speeds the run up. Who samples a group does not change its
/// tokens.
///
/// A group of episodes waits here from its first turn on. All its turns then go to one sampler,
/// which has their keys. If that is lost, the turns that it owes go to the next.
class Dispatcher {
 public:
  Dispatcher(rollout::Options options, int64_t vocab_size, std::vector<comm::Envelope>& outbox);

  void join(const std::string& name);

  /// Removes a sampler. Its unfinished groups wait for another one.
  void lose(const std::string& name);

  /// Sets the published version. No sampler gets more work until it is confirmed to hold it.
  /// The samplers' speeds change only here, since all have finished some groups by then.
  void publish(int64_t version, double now);
  /// Records that a sampler holds the published version.
  void confirm(const std::string& name);
  /// Takes a comm::Capacity. Returns false if it is not from a sampler, or is out of range.
  bool set_capacity(const std::string& name, int64_t sequences);

  void add(const std::vector<comm::Prompt>& prompts);
  void add(const comm::SampleTurn& request);
  /// Assigns waiting groups. The outbox gets their turns, or one Sample for each chosen sampler.
  void hand_out(double now);

  /// Accepts a finished group. Returns false unless the sampler was given that group, and the
  /// completions are well formed and come from versions that it has held since.
  bool take_back(const std::string& name, const comm::Group& group, double now);

  /// Accepts a turn, on the same conditions.
  bool take_back(const std::string& name, const comm::TurnSampled& sampled);
  /// Frees the sampler of a group whose episodes have ended.
  void end(const comm::Played& played, double now);

  /// How many evaluation rows must be in flight to keep all samplers and rewards busy.
  [[nodiscard]] int64_t eval_window() const;

  [[nodiscard]] bool is_busy() const { return !sampler_of_.empty(); }
  /// Whether a sampler has been asked for a turn of the group, and has yet to answer.
  [[nodiscard]] bool owes_turn(int64_t group) const;
  /// The samplers that owe a group or a turn.
  [[nodiscard]] std::vector<std::string> busy_samplers() const;

 private:
  struct Job {
    comm::Prompt prompt;
    bool is_played = false;
    std::map<int32_t, comm::SampleTurn> turns;  // that are not yet sampled, by sequence
    int64_t version = 0;                        // when it was handed out
  };
  struct Sampler {
    int64_t version = -1;
    std::map<int64_t, Job> jobs;  // by group
    int64_t sequences = 0;        // the completions of those groups
    int64_t capacity = 0;
    Throughput throughput;
    double speed = 1;           // its throughput over the median, or 1 if it is not known
    double reliable_speed = 0;  // 0 during a trial, and until it first holds the weights
    double finish_time = 0;     // with one more group, where a group takes 1 at the median speed
  };

  void finish(const std::string& name, int64_t group, std::span<const comm::Completion> completions,
              double now);
  void update_speeds(double now);
  void rely_on(Sampler& sampler, double speed);
  void update_availability(const std::string& name);
  [[nodiscard]] double latest_finish_time() const;
  [[nodiscard]] bool is_valid(const comm::Completion& completion, int64_t oldest_version) const;

  rollout::Options options_;
  int64_t vocab_size_;
  std::vector<comm::Envelope>& outbox_;
  int64_t version_ = 0;
  std::unordered_map<std::string, Sampler> samplers_;
  int64_t reliable_samplers_ = 0;  // those with a reliable speed
  double reliable_speed_ = 0;      // its sum
  int64_t total_capacity_ = 0;
  /// The samplers that have room and hold the published version, by their finish times.
  std::set<std::pair<double, std::string>> available_;
  std::map<int64_t, Job> waiting_;                       // by group, as the oldest is needed first
  std::unordered_map<int64_t, std::string> sampler_of_;  // each group that is handed out
};

}  // namespace cohort::run
