#pragma once

#include <map>
#include <utility>
#include <vector>

#include "comm/messages.h"
#include "run/config.h"
#include "run/step.h"

namespace cohort::run {

/// Gathers one evaluation at a time. Its groups have numbers of their own, so it draws none of the
/// training's random numbers, and each evaluation draws the same ones.
class Evaluator {
 public:
  Evaluator(const Config& config, std::vector<comm::Prompt> prompts,
            std::vector<comm::Envelope>& outbox);

  [[nodiscard]] bool is_due(int64_t step) const;

  void begin(int64_t step);

  /// Returns further prompts to sample, so that at most `window` rows are held at once.
  std::vector<comm::Prompt> release(int64_t window);
  void fill(int64_t group, std::vector<comm::Completion> completions);
  bool on(const comm::Scored& scored);

  /// Gives up the rows that are scored, in their order.
  std::vector<EvaluatedRow> take_rows();

  [[nodiscard]] bool awaits_text_worker() const { return scoring_ > 0; }
  [[nodiscard]] bool is_done() const { return result_.texts.size() == prompts_.size(); }
  Evaluation take() { return std::exchange(result_, {}); }

 private:
  const Config& config_;
  std::vector<comm::Prompt> prompts_;
  std::vector<comm::Envelope>& outbox_;
  Evaluation result_;
  std::map<int64_t, EvaluatedRow> held_;  // by group: released, but not yet taken
  int64_t scoring_ = 0;
};

}  // namespace cohort::run
