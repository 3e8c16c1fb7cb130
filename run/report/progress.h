#pragma once

#include <cstdint>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "run/config/step.h"

namespace cohort::run {

/// What a run shows on standard error: a line for each step, and on a terminal a bar below them.
class Progress {
 public:
  /// Without `shows_scores`, the lines of steps and evaluations are only logged.
  explicit Progress(int64_t steps = 0, std::vector<std::string> reward_names = {},
                    bool shows_scores = true);
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress();

  /// Prints a line above the bar, and logs it.
  void say(const std::string& text) const;

  /// Says what is going on until the next step ends. Only a terminal shows it.
  void status(const std::string& text);

  /// Shows a finished step, and tells of skipped updates and dropped rows.
  void show(const Step& step, const nlohmann::ordered_json& metrics);

  void show_warmup(const Step& step, const nlohmann::ordered_json& metrics, int64_t steps);

  void show(const Evaluation& evaluation, const nlohmann::ordered_json& metrics) const;

  /// Shows each reward's first failure and first traceback, and how far an evaluation has come.
  void show(const comm::Scored& scored, const comm::Prepared& prepared);

 private:
  using Items = std::vector<std::string>;

  void render() const;
  /// Shows `items` as the line of a step, which is the `done`th of `steps`.
  void show_step(const Step& step, std::string_view kind, int64_t done, int64_t steps, Items items);

  /// Prints items on one line. A terminal's line is broken between them.
  void say_items(const Items& items) const;
  /// The rewards and the lengths among the metrics whose names begin with `prefix`.
  void add_scores(Items& items, const nlohmann::ordered_json& metrics,
                  const std::string& prefix) const;

  int64_t steps_;
  std::vector<std::string> reward_names_;
  bool shows_scores_;
  bool on_terminal_;
  std::string bar_;
  std::optional<double> step_seconds_;              // a running mean
  std::set<std::pair<size_t, bool>> shown_faults_;  // by reward, with and without a traceback
  size_t evaluated_ = 0;
  bool warned_of_dropped_rows_ = false;
};

}  // namespace cohort::run
