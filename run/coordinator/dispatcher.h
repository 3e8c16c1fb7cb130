#pragma once

#include <deque>
#include <map>
#include <string>
#include <unordered_map>
#include <vector>

#include "comm/protocol/message.h"
#include "rollout/options.h"

namespace cohort::run {

/// Decides which sampler (a rollout worker, or a rank in a run without workers) samples which group
/// of completions.
///
/// Prompts wait in the order of their group numbers. Samplers that may have room wait in a queue.
/// hand_out() gives the oldest prompt to the sampler at the front, and moves that sampler to the
/// back. A sampler that has its fair share of prompts, or lacks the published version of the
/// weights, leaves the queue until it returns a group or confirms the version. So dispatching a
/// group costs the same however many samplers there are.
class Dispatcher {
 public:
  Dispatcher(const rollout::Options& options, int64_t vocab_size,
             std::vector<comm::Envelope>& outbox);

  void join(const std::string& name) { samplers_[name]; }

  /// Removes a sampler. Its unfinished groups wait for another one.
  void lose(const std::string& name);

  /// Sets the published version. No sampler gets more work until it is confirmed to hold it.
  void publish(int64_t version);
  /// Records that a sampler holds the published version.
  void confirm(const std::string& name);

  void add(const std::vector<comm::Prompt>& prompts);
  /// Assigns waiting prompts, and puts one Sample message for each chosen sampler in the outbox.
  void hand_out();

  /// Accepts a finished group. Returns false unless the sampler was given that group, and the
  /// completions are well formed and come from versions that it has held since.
  bool take_back(const std::string& name, const comm::Group& group);

  /// How many evaluation rows must be in flight to keep all samplers and rewards busy.
  [[nodiscard]] int64_t eval_window() const;

  [[nodiscard]] bool is_busy() const { return handed_out_ > 0; }
  [[nodiscard]] std::vector<std::string> busy_samplers() const;

 private:
  struct Job {
    comm::Prompt prompt;
    int64_t version;
  };
  struct Sampler {
    int64_t version = -1;
    std::map<int64_t, Job> jobs;  // by group
    bool is_queued = false;
  };

  void queue(const std::string& name);
  [[nodiscard]] int64_t eval_share() const;
  [[nodiscard]] int64_t fair_share(const comm::Prompt& next) const;
  [[nodiscard]] bool is_valid(const comm::Completion& completion, int64_t oldest_version) const;

  rollout::Options options_;
  int64_t vocab_size_;
  std::vector<comm::Envelope>& outbox_;
  int64_t version_ = 0;
  std::unordered_map<std::string, Sampler> samplers_;
  std::deque<std::string> queue_;            // samplers that may have room
  std::map<int64_t, comm::Prompt> waiting_;  // by group, as the oldest is needed first
  int64_t handed_out_ = 0;
};

}  // namespace cohort::run
