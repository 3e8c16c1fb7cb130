#pragma once

#include <deque>
#include <map>
#include <string>
#include <unordered_map>
#include <vector>

#include "comm/messages.h"
#include "rollout/options.h"

namespace cohort::run {

/// Who samples which group. New work goes round the samplers that hold the published version, so a
/// group costs the same however many there are.
class Dispatcher {
 public:
  Dispatcher(const rollout::Options& options, int64_t vocab_size,
             std::vector<comm::Envelope>& outbox);

  void join(const std::string& name) { samplers_[name]; }

  /// Its groups wait for another sampler.
  void lose(const std::string& name);

  /// Nobody gets more work until they hold this version.
  void publish(int64_t version);
  void confirm(const std::string& name);

  void add(const std::vector<comm::Prompt>& prompts);
  void hand_out();

  /// Returns false unless the sampler was given that group, and the completions could have come
  /// from the weights that it has had since.
  bool take_back(const std::string& name, const comm::Group& group);

  /// Rows of an evaluation that keep all samplers and rewards busy.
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
  [[nodiscard]] bool is_sound(const comm::Completion& completion, int64_t oldest_version) const;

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
