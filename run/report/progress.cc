#include "run/report/progress.h"

#include <spdlog/spdlog.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <fmt/format.h>
#include <algorithm>
#include <cmath>
#include <iostream>
#include <ranges>

namespace cohort::run {
namespace {

constexpr std::string_view kClearLine = "\r\033[K";

std::string excerpt(std::string_view text) {
  constexpr size_t kMaxBytes = 400;
  if (text.size() <= kMaxBytes) return printable(text);
  size_t end = kMaxBytes;
  while (end > 0 && (text[end] & 0xC0) == 0x80) --end;  // not inside a UTF-8 character
  return printable(text.substr(0, end)) + "...";
}

std::string reward_text(const nlohmann::ordered_json& mean,
                        const nlohmann::ordered_json& failures) {
  return (mean.is_null() ? "none" : fmt::format("{:.3f}", mean.get<double>())) +
         (failures == 0 ? "" : fmt::format(" ({} failed)", failures.dump()));
}

/// The completion with the step's median reward.
std::string example(const Step& step, std::string_view title) {
  std::vector<std::tuple<learner::Reward, size_t, size_t>> ranking;
  for (size_t group = 0; group < step.scored_groups.size(); ++group) {
    for (size_t member = 0; member < step.scored_groups[group].rewards.size(); ++member) {
      ranking.emplace_back(step.scored_groups[group].rewards[member], group, member);
    }
  }
  std::ranges::sort(ranking);
  const auto [reward, group, member] = ranking[ranking.size() / 2];
  const comm::Scored& scored = step.scored_groups[group].scored;
  return fmt::format("{} (step {}, reward {})\n  prompt:     {}\n  completion: {}\n", title,
                     step.position.step, reward ? fmt::format("{:.3g}", *reward) : "none",
                     excerpt(scored.question), excerpt(scored.completions[member]));
}

}  // namespace

std::string clock_time(double seconds) {
  const int64_t whole = std::llround(seconds);
  if (whole < 3600) return fmt::format("{}:{:02}", whole / 60, whole % 60);
  return fmt::format("{}:{:02}:{:02}", whole / 3600, whole / 60 % 60, whole % 60);
}

std::string printable(std::string_view text) {
  std::string line;
  for (size_t i = 0; i < text.size(); ++i) {
    const auto byte = static_cast<unsigned char>(text[i]);
    if (byte == 0xC2 && i + 1 < text.size() && (text[i + 1] & 0xE0) == 0x80) {  // U+0080 to U+009F
      line += fmt::format("\\x{:02x}", static_cast<unsigned char>(text[++i]));
    } else if (byte < 0x20 || byte == 0x7F) {
      line += byte == '\n' ? "\\n" : fmt::format("\\x{:02x}", byte);
    } else {
      line += text[i];
    }
  }
  return line;
}

std::string indented(std::string_view text) {
  std::string lines;
  for (const auto line : std::views::split(text, '\n'))
    lines += "  " + printable({line.begin(), line.end()}) + '\n';
  return lines;
}

Progress::Progress(int64_t steps) : steps_(steps), on_terminal_(isatty(STDERR_FILENO) != 0) {}

Progress::~Progress() {
  if (on_terminal_) std::cerr << kClearLine;
}

void Progress::render() const {
  winsize size{};
  ioctl(STDERR_FILENO, TIOCGWINSZ, &size);
  std::cerr << kClearLine << bar_.substr(0, size.ws_col > 0 ? size.ws_col - 1 : 79);
}

void Progress::say(const std::string& text) const {
  spdlog::info(printable(text));
  std::cerr << (on_terminal_ ? kClearLine : "") << printable(text) << '\n';
  if (on_terminal_) render();
}

void Progress::status(const std::string& text) {
  bar_ = printable(text);
  if (on_terminal_) render();
}

void Progress::show(const comm::Scored& scored, const comm::Prepared& prepared) {
  std::set<std::string> summaries;  // a failed episode is the same fault of every reward
  for (const comm::RewardFault& fault : scored.faults) {
    if (!shown_faults_.emplace(fault.reward, fault.traceback.empty()).second ||
        !summaries.insert(fault.summary).second) {
      continue;
    }
    if (!fault.traceback.empty())
      std::cerr << (on_terminal_ ? kClearLine : "") << indented(fault.traceback);
    say(fmt::format(
        "Warning: {} A run counts such failures, and lists them in logs/text-worker.log.",
        fault.summary));
  }
  if (scored.group < 0) {
    const size_t total = prepared.eval_prompts.size();
    status(fmt::format("Evaluating: {} of {} rows", 1 + (evaluated_++ % total), total));
  }
}

void Progress::show(const Evaluation& evaluation, const nlohmann::ordered_json& metrics) const {
  if (!metrics.contains("eval/pass@1")) return;  // the run has a teacher, and no reward
  say(fmt::format("eval after step {}  reward {}  pass@1 {:.3f}", evaluation.step,
                  reward_text(metrics["eval/reward"], metrics["eval/reward_failures"]),
                  metrics["eval/pass@1"].get<double>()));
}

void Progress::show(const Step& step, const nlohmann::ordered_json& metrics) {
  const int64_t done = step.position.step;
  if (step.update_totals.skipped())
    say(fmt::format("Step {} skipped an update, as its gradient is not finite.", done));
  if (step.position.cursor > step.position.groups && !std::exchange(warned_of_dropped_rows_, true))
    say("Some prompts are too long or unusable, and are left out. See logs/text-worker.log.");
  if (first_example_.empty()) {
    first_example_ = example(step, done == 1 ? "Before" : "On resuming");
  } else {
    last_example_ = example(step, "After");
  }
  step_seconds_ = std::lerp(step_seconds_.value_or(step.times.step), step.times.step, 0.25);
  const bool has_teacher = metrics.contains("teacher/kl");
  const std::string line = fmt::format(
      "step {}/{}  reward {}{}  {:.0f} tokens/s  {} left", done, steps_,
      reward_text(metrics["reward"], metrics["reward_failures"]),
      has_teacher ? fmt::format("  teacher KL {:.3f}", metrics["teacher/kl"].get<double>()) : "",
      metrics["tokens_per_second"].get<double>(),
      clock_time(*step_seconds_ * static_cast<double>(steps_ - done)));
  constexpr int64_t kWidth = 20;
  bar_ = fmt::format("[{:.<{}}] {}", std::string(kWidth * done / steps_, '#'), kWidth, line);
  if (on_terminal_ && done < steps_) {
    spdlog::info(line);
    render();
  } else {
    say(on_terminal_ ? std::exchange(bar_, "") : line);
  }
  if (metrics.value("tools/call_frequency", 1.0) == 0) {
    warn_once(done,
              "no episode called a tool. See in samples.jsonl whether the model skips them, or "
              "writes its calls in a form that needs another rollout.tool_parser.");
  }
  if (metrics.value("tools/failure_frequency", 0.0) == 1) {
    warn_once(done,
              "every call of a tool failed. See the errors in samples.jsonl, and any traceback in "
              "logs/text-worker.log.");
  }
  if (has_teacher) return;  // which gives a signal whatever the rewards are
  if (metrics["reward"].is_null() && metrics["reward_failures"] == 0)
    warn_once(done, "every reward returned None, so there was nothing to learn from.");
  warn_of_zero_variance(done, metrics["frac_reward_zero_std"] == 1);
}

void Progress::warn_once(int64_t step, const std::string& text) {
  if (warnings_.insert(text).second) say(fmt::format("Warning: in step {}, {}", step, text));
}

void Progress::warn_of_zero_variance(int64_t step, bool has_zero_variance) {
  constexpr int64_t kPatience = 10;
  zero_variance_steps_ = has_zero_variance ? zero_variance_steps_ + 1 : 0;
  const bool whole_run = step == steps_ && zero_variance_steps_ == step;
  if (zero_variance_steps_ == kPatience || (whole_run && zero_variance_steps_ < kPatience)) {
    say(
        fmt::format("Warning: since step {} the rewards have not differed within any group, so "
                    "they have zero variance and give no learning signal.",
                    step - zero_variance_steps_ + 1));
  }
}

}  // namespace cohort::run
