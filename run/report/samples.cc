#include "run/report/samples.h"

#include <algorithm>

#include "run/report/metrics.h"

namespace cohort::run {

std::string samples_of(int64_t step, const comm::Group& group, const ScoredGroup& scored_group,
                       const comm::Prepared& prepared) {
  using Json = nlohmann::ordered_json;
  std::string lines;
  const bool is_eval = group.prompt.is_eval();
  for (size_t member = 0; member < group.completions.size(); ++member) {
    const comm::Completion& completion = group.completions[member];
    Json rewards;
    for (size_t i = 0; i < prepared.reward_names.size(); ++i) {
      rewards[prepared.reward_names[i]] = or_null(scored_group.scored.rewards[member][i]);
    }
    Json line = {
        {"step", step},
        {"group", group.prompt.group - (is_eval ? comm::kFirstEvalGroup : 0)},
        {"row", group.prompt.row},
        {"prompt", scored_group.scored.prompt},
        {"completion", scored_group.scored.completions[member]},
        {"prompt_ids", group.prompt.ids},
        {"completion_ids", completion.ids},
        {"logprobs", completion.logprobs},
        {"version", std::ranges::min(completion.versions)},
        {"versions", completion.versions},
        {"finish", completion.stopped ? "stop" : "length"},
        {"rewards", rewards},
        {"reward", or_null(scored_group.rewards[member])},
        {"advantage", is_eval ? Json() : Json(group.advantages[member])},
    };
    const Json extras = Json::parse(scored_group.scored.extras[member]);
    for (const auto& [name, value] : extras.items())
      line[line.contains(name) ? "extra/" + name : name] = value;
    lines += line.dump() + '\n';
  }
  return lines;
}

}  // namespace cohort::run
