#pragma once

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

  /// Returns the prompts to sample.
  const std::vector<comm::Prompt>& begin(int64_t step);
  void fill(int64_t group, std::vector<comm::Completion> completions);
  bool on(const comm::Scored& scored);

  [[nodiscard]] bool awaits_text_worker() const { return scoring_ > 0; }
  [[nodiscard]] bool is_done() const { return unscored_ == 0; }
  Evaluation take() { return std::exchange(result_, {}); }

 private:
  const Config& config_;
  std::vector<comm::Prompt> prompts_;
  std::vector<comm::Envelope>& outbox_;
  Evaluation result_;
  size_t unscored_ = 0;
  int64_t scoring_ = 0;
};

}  // namespace cohort::run
