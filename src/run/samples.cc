#include "run/samples.h"

#include <algorithm>

#include "run/metrics.h"

namespace cohort::run {
namespace {

using Json = nlohmann::ordered_json;

void add_lines(std::vector<Json>& lines, int64_t step, const comm::Group& group,
               const GroupText& text, const comm::Prepared& prepared) {
  const bool is_eval = group.prompt.is_eval();
  for (size_t member = 0; member < group.completions.size(); ++member) {
    const comm::Completion& completion = group.completions[member];
    Json rewards;
    for (size_t i = 0; i < prepared.reward_names.size(); ++i) {
      rewards[prepared.reward_names[i]] = or_null(text.scored.rewards[member][i]);
    }
    Json line = {
        {"step", step},
        {"group", group.prompt.group - (is_eval ? comm::kFirstEvalGroup : 0)},
        {"row", group.prompt.row},
        {"prompt", text.scored.prompt},
        {"completion", text.scored.completions[member]},
        {"prompt_ids", group.prompt.ids},
        {"completion_ids", completion.ids},
        {"logprobs", completion.logprobs},
        {"version", std::ranges::min(completion.versions)},
        {"versions", completion.versions},
        {"finish", completion.stopped ? "stop" : "length"},
        {"rewards", rewards},
        {"reward", or_null(text.rewards[member])},
        {"advantage", is_eval ? Json() : Json(group.advantages[member])},
    };
    const Json extras = Json::parse(text.scored.extras[member]);
    for (const auto& [name, value] : extras.items())
      line[line.contains(name) ? "extra/" + name : name] = value;
    lines.push_back(std::move(line));
  }
}

}  // namespace

std::vector<Json> samples_of(const Step& step, const comm::Prepared& prepared, size_t groups) {
  std::vector<Json> lines;
  for (size_t index = 0; index < std::min(groups, step.groups.size()); ++index) {
    add_lines(lines, step.position.step, step.groups[index], step.texts[index], prepared);
  }
  return lines;
}

std::vector<Json> samples_of(const Evaluation& evaluation, const comm::Prepared& prepared) {
  std::vector<Json> lines;
  for (size_t index = 0; index < evaluation.groups.size(); ++index) {
    add_lines(lines, evaluation.step, evaluation.groups[index], evaluation.texts[index], prepared);
  }
  return lines;
}

}  // namespace cohort::run
