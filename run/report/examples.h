#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "run/config/step.h"

namespace cohort::run {

/// The row's columns other than its prompt, on one line, such as `answer: "Paris"`.
std::string columns_text(const comm::Scored& scored);

/// Chooses the completions that the terminal shows: one now and then, and two for the same prompt
/// at the end.
class Examples {
 public:
  Examples(int64_t steps, std::vector<std::string> reward_names);

  /// Returns the lines to show after a step, which for most steps are none.
  std::vector<std::string> add(const Step& step);
  void add(const EvaluatedRow& row);

  /// One prompt's first completion and its last. It is a held-out prompt if there are any. If the
  /// last step had only new prompts, this is a completion of that step alone.
  [[nodiscard]] std::string before_and_after() const;

 private:
  /// The completion with its group's median reward.
  struct Example {
    int64_t step = 0;
    double reward = 0;
    std::string prompt;
    std::string columns;
    std::string completion;
    std::string scores;
  };

  /// Each row's first example and its newest, for a limited number of rows.
  using History = std::map<int64_t, std::pair<Example, Example>>;

  [[nodiscard]] Example example_of(int64_t step, const ScoredGroup& scored_group) const;
  static void remember(History& history, int64_t row, const Example& example);
  static std::vector<std::string> lines_of(const std::vector<Example>& of_one_prompt);

  int64_t steps_;
  std::vector<std::string> reward_names_;
  History training_;
  History held_out_;
  std::optional<Example> newest_;
  int64_t shown_step_ = 0;
  double seconds_since_shown_ = 0;
};

}  // namespace cohort::run
