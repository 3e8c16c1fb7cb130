#include "run/report/examples.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <algorithm>
#include <nlohmann/json.hpp>
#include <numeric>

#include "run/report/terminal_text.h"

namespace cohort::run {
namespace {

constexpr size_t kMaxBytes = 300;  // of each text

std::string score_text(learner::Reward score) {
  return score ? fmt::format("{:.3g}", *score) : "none";
}

template <typename Item>
Item median_of(std::vector<Item> items, const auto& key) {
  std::ranges::stable_sort(items, {}, key);
  return items[items.size() / 2];
}

}  // namespace

std::string columns_text(const comm::Scored& scored) {
  std::vector<std::string> cells;
  const auto columns = nlohmann::ordered_json::parse(scored.columns);
  for (const auto& [name, value] : columns.items())
    cells.push_back(fmt::format("{}: {}", name, value.dump()));
  return excerpt(fmt::format("{}", fmt::join(cells, ", ")), kMaxBytes);
}

Examples::Examples(int64_t steps, std::vector<std::string> reward_names)
    : steps_(steps), reward_names_(std::move(reward_names)) {}

Examples::Example Examples::example_of(int64_t step, const ScoredGroup& scored_group) const {
  const auto& [scored, rewards, failures] = scored_group;
  std::vector<size_t> members(rewards.size());
  std::iota(members.begin(), members.end(), 0);
  const size_t member = median_of(members, [&](size_t each) { return scored_group.rewards[each]; });
  std::string scores;
  for (size_t i = 0; i < reward_names_.size(); ++i) {
    scores +=
        fmt::format(", {} {}", printable(reward_names_[i]), score_text(scored.rewards[member][i]));
  }
  return {step,
          rewards[member].value_or(0),
          excerpt(scored.question, kMaxBytes),
          columns_text(scored),
          excerpt(scored.completions[member], kMaxBytes),
          scores};
}

void Examples::remember(History& history, int64_t row, const Example& example) {
  constexpr size_t kMaxRows = 1000;
  const auto known = history.find(row);
  if (known != history.end() && known->second.first.prompt == example.prompt) {
    known->second.second = example;
  } else if (history.size() < kMaxRows) {
    history.try_emplace(row, example, example);
  }
}

std::vector<std::string> Examples::add(const Step& step) {
  constexpr double kMaxSecondsApart = 300;
  const int64_t done = step.position.step;
  std::vector<Example> examples;
  for (size_t i = 0; i < step.groups.size(); ++i) {
    examples.push_back(example_of(done, step.scored_groups[i]));
    remember(training_, step.groups[i].prompt.row, examples.back());
  }
  newest_ = median_of(examples, &Example::reward);
  seconds_since_shown_ += step.times.step;
  const bool is_due = shown_step_ == 0 ||
                      done - shown_step_ >= std::clamp<int64_t>(steps_ / 10, 5, 100) ||
                      seconds_since_shown_ > kMaxSecondsApart;
  if (!is_due || done == steps_) return {};
  shown_step_ = done;
  seconds_since_shown_ = 0;
  return lines_of({*newest_});
}

void Examples::add(const EvaluatedRow& row) {
  remember(held_out_, row.group.prompt.row, example_of(row.step, row.scored_group));
}

std::vector<std::string> Examples::lines_of(const std::vector<Example>& of_one_prompt) {
  const Example& first = of_one_prompt.front();
  std::vector<std::string> lines = {"  | prompt: " + first.prompt};
  if (!first.columns.empty()) lines.push_back("  | " + first.columns);
  for (const Example& example : of_one_prompt) {
    lines.push_back(
        fmt::format("  | step {}{}: {}", example.step, example.scores, example.completion));
  }
  return lines;
}

std::string Examples::before_and_after() const {
  if (!newest_) return "";
  const auto text = [](std::string_view title, const std::vector<Example>& examples) {
    return fmt::format("{}:\n{}\n", title, fmt::join(lines_of(examples), "\n"));
  };
  for (const History* history : {&held_out_, &training_}) {
    // Of the prompts that were first seen the earliest, the one with the median gain.
    std::map<int64_t, std::vector<std::vector<Example>>> by_first_step;
    for (const auto& [row, pair] : *history) {
      const auto& [before, after] = pair;
      if (before.step < after.step && after.step == newest_->step)
        by_first_step[before.step].push_back({before, after});
    }
    if (by_first_step.empty()) continue;
    const auto gain = [](const std::vector<Example>& pair) {
      return pair[1].reward - pair[0].reward;
    };
    return text(
        history == &held_out_ ? "Before and after, on a held-out prompt" : "Before and after",
        median_of(by_first_step.begin()->second, gain));
  }
  return text("A completion of the last step", {*newest_});
}

}  // namespace cohort::run
