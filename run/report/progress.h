#pragma once

#include <cstdint>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>
#include <string>

#include "run/config/step.h"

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

  /// Shows a finished step, and warns of skipped updates, dropped rows, unused tools and
  /// zero-variance rewards.
  void show(const Step& step, const nlohmann::ordered_json& metrics);

  void show(const Evaluation& evaluation, const nlohmann::ordered_json& metrics) const;

  /// Shows each reward's first failure and first traceback, and how far an evaluation has come.
  void show(const comm::Scored& scored, const comm::Prepared& prepared);

  /// A typical completion from the first step shown, and one from the last.
  [[nodiscard]] std::string before_and_after() const { return first_example_ + last_example_; }

 private:
  void render() const;
  void warn_once(int64_t step, const std::string& text);
  void warn_of_zero_variance(int64_t step, bool has_zero_variance);

  int64_t steps_;
  bool on_terminal_;
  std::string bar_;
  std::optional<double> step_seconds_;              // a running mean
  std::set<std::pair<size_t, bool>> shown_faults_;  // by reward, with and without a traceback
  size_t evaluated_ = 0;
  bool warned_of_dropped_rows_ = false;
  std::set<std::string> warnings_;   // of warn_once()
  int64_t zero_variance_steps_ = 0;  // in a row
  std::string first_example_;
  std::string last_example_;
};

/// Formats a duration, such as 4:05 or 1:04:05.
std::string clock_time(double seconds);

/// Escapes newlines and other control characters, which a terminal could take for commands.
std::string printable(std::string_view text);

/// Indents each line of a text, and escapes its control characters.
std::string indented(std::string_view text);

}  // namespace cohort::run
