#include "run/report/progress.h"

#include <spdlog/spdlog.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <cmath>
#include <iostream>
#include <ranges>

#include "run/report/metrics.h"
#include "run/report/terminal_text.h"

namespace cohort::run {
namespace {

using Json = nlohmann::ordered_json;

constexpr std::string_view kClearLine = "\r\033[K";

/// The columns that a line can fill without wrapping.
size_t terminal_width() {
  winsize size{};
  ioctl(STDERR_FILENO, TIOCGWINSZ, &size);
  return size.ws_col > 0 ? size.ws_col - 1 : 79;
}

/// Joins the pieces with `gap`, and begins an indented line where the terminal's is full.
std::string wrapped(const std::vector<std::string>& pieces, std::string_view gap) {
  const size_t width = terminal_width();
  std::string text = pieces.at(0);
  size_t used = text.size();
  for (const std::string& piece : std::views::drop(pieces, 1)) {
    const bool fits = used + gap.size() + piece.size() <= width;
    text += fmt::format("{}{}", fits ? gap : "\n    ", piece);
    used = (fits ? used + gap.size() : 4) + piece.size();
  }
  return text;
}

std::string score_text(const Json& metrics, const std::string& name) {
  const auto score = number_in(metrics, name);
  return score ? fmt::format("{:.3f}", *score) : "none";
}

}  // namespace

Progress::Progress(int64_t steps, std::vector<std::string> reward_names, bool shows_scores)
    : steps_(steps),
      reward_names_(std::move(reward_names)),
      shows_scores_(shows_scores),
      on_terminal_(isatty(STDERR_FILENO) != 0) {}

Progress::~Progress() {
  if (on_terminal_) std::cerr << kClearLine;
}

void Progress::render() const { std::cerr << kClearLine << bar_.substr(0, terminal_width()); }

void Progress::say(const std::string& text) const {
  const std::string line = printable(text);
  spdlog::info(line);
  if (!on_terminal_) {
    std::cerr << line + '\n';
    return;
  }
  std::vector<std::string> words;
  for (const auto word : std::views::split(line, ' ')) words.emplace_back(word.begin(), word.end());
  // A line with a command in it stays whole, so that it can be copied.
  const bool may_wrap = line.starts_with("Warning: ") || line.starts_with("  | ");
  std::cerr << kClearLine << (may_wrap ? wrapped(words, " ") : line) << '\n';
  render();
}

void Progress::say_items(const Items& items) const {
  const std::string line = fmt::format("{}", fmt::join(items, "  "));
  spdlog::info(line);
  if (!shows_scores_) return;
  if (!on_terminal_) {
    std::cerr << line + '\n';
    return;
  }
  std::cerr << kClearLine << wrapped(items, "  ") << '\n';
  render();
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
  if (comm::is_eval(scored.group) && shows_scores_) {
    const size_t total = prepared.eval_prompts.size();
    status(fmt::format("Evaluating: {} of {} rows", 1 + (evaluated_++ % total), total));
  }
}

void Progress::add_scores(Items& items, const Json& metrics, const std::string& prefix) const {
  if (!reward_names_.empty()) items.push_back("reward " + score_text(metrics, prefix + "reward"));
  if (const Json& failures = metrics[prefix + "reward_failures"]; failures != 0 && !items.empty())
    items.back() += fmt::format(" ({} failed)", failures.dump());
  if (reward_names_.size() > 1) {
    for (const std::string& name : reward_names_) {
      const std::string metric = fmt::format("{}rewards/{}/mean", prefix, name);
      items.push_back(fmt::format("{} {}", printable(name), score_text(metrics, metric)));
    }
  }
  if (metrics.contains(prefix + "teacher/kl"))
    items.push_back("teacher KL " + score_text(metrics, prefix + "teacher/kl"));
  const auto of_completions = [&](std::string_view name) {
    return number_in(metrics, fmt::format("{}completions/{}", prefix, name)).value_or(0);
  };
  items.push_back(fmt::format("length {:.0f}", of_completions("mean_length")));
  items.push_back(fmt::format("cut off {:.0f}%", 100 * of_completions("clipped_ratio")));
}

void Progress::show(const Evaluation& evaluation, const Json& metrics) const {
  Items items = {fmt::format("eval after step {}", evaluation.step)};
  add_scores(items, metrics, "eval/");
  say_items(items);
  for (const size_t k : std::set<size_t>{1, evaluation.scored_groups.at(0).rewards.size()}) {
    items = {fmt::format("  pass@{}", k)};
    for (const std::string& name : reward_names_) {
      const std::string metric = fmt::format("eval/rewards/{}/pass@{}", name, k);
      if (metrics.contains(metric))
        items.push_back(fmt::format("{} {}", printable(name), score_text(metrics, metric)));
    }
    if (items.size() > 1) say_items(items);
  }
}

void Progress::show(const Step& step, const Json& metrics) {
  Items items;
  add_scores(items, metrics, "");
  show_step(step, "step", step.position.step, steps_, std::move(items));
}

void Progress::show_warmup(const Step& step, const Json& metrics, int64_t steps) {
  show_step(step, "warm-up", metrics["warmup_step"], steps,
            {"loss " + score_text(metrics, "warmup/loss")});
  if (step.position.step == 0) step_seconds_.reset();
}

void Progress::show_step(const Step& step, std::string_view kind, int64_t done, int64_t steps,
                         Items items) {
  if (step.update_totals.skipped())
    say(fmt::format("Step {} skipped an update, as its gradient is not finite.", done));
  if (const int64_t updates = step.update_totals.left_out; updates > 0)
    say(fmt::format("Warning: step {} lacks its last {} update{}, as the run is ending.", done,
                    updates, updates > 1 ? "s" : ""));
  if (step.position.dropped_rows() > 0 && !std::exchange(warned_of_dropped_rows_, true))
    say("Some prompts are too long or unusable, and are left out. See logs/text-worker.log.");

  step_seconds_ = std::lerp(step_seconds_.value_or(step.times.step), step.times.step, 0.25);
  const std::string count = fmt::format("{} {}/{}", kind, done, steps);
  const std::string pace =
      fmt::format("{:.0f} tokens/s  {} left", step.completions().tokens / step.times.step,
                  clock_time(*step_seconds_ * static_cast<double>(steps - done)));
  constexpr int64_t kWidth = 20;
  bar_ = done == steps ? ""
                       : fmt::format("[{:.<{}}] {}  {}", std::string(kWidth * done / steps, '#'),
                                     kWidth, count, pace);
  items.insert(items.begin(), count);
  if (!on_terminal_) items.push_back(pace);
  say_items(items);
}

}  // namespace cohort::run
