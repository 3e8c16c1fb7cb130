#pragma once

#include <cstdint>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>
#include <string>

#include "run/step.h"

namespace cohort::run {

/// What a run shows on standard error: a bar on a terminal, and otherwise a line for each step.
class Progress {
 public:
  explicit Progress(int64_t steps);
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress();

  /// Prints a line above the bar, and logs it.
  void say(const std::string& text) const;

  /// Says what is going on until the next step ends. Only a terminal shows it.
  void status(const std::string& text);

  /// With warnings of skipped updates, dropped rows and rewards that teach nothing.
  void show(const Step& step, const nlohmann::ordered_json& metrics);

  void show(const Evaluation& evaluation, const nlohmann::ordered_json& metrics) const;

  /// Shows each reward's first failure and first traceback, and how far an evaluation has come.
  void show(const comm::Scored& scored, const comm::Prepared& prepared);
  void tell_of_eval_rows(const comm::Prepared& prepared) const;

  /// A typical completion from the first step shown, and one from the last.
  [[nodiscard]] std::string before_and_after() const { return first_example_ + last_example_; }

 private:
  void draw() const;
  void warn_of_flat_rewards(int64_t step, bool is_flat);

  int64_t steps_;
  bool on_terminal_;
  std::string bar_;
  std::optional<double> step_seconds_;              // a running mean
  std::set<std::pair<size_t, bool>> shown_faults_;  // by reward, with and without a traceback
  size_t evaluated_ = 0;
  bool told_of_drops_ = false;
  int64_t flat_steps_ = 0;  // in a row
  std::string first_example_;
  std::string last_example_;
};

/// Such as 4:05 or 1:04:05.
std::string clock_time(double seconds);

/// One line with no control characters, which could command a terminal.
std::string printable(std::string_view text);

/// The same for each line, which it indents.
std::string indented(std::string_view text);

}  // namespace cohort::run
