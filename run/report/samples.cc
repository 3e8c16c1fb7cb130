#include "run/report/samples.h"

#include <algorithm>

#include "run/report/metrics.h"

namespace cohort::run {

std::string samples_of(int64_t step, const comm::Group& group, const ScoredGroup& scored_group,
                       const comm::Prepared& prepared) {
  using Json = nlohmann::ordered_json;
  std::string lines;
  const bool is_eval = comm::is_eval(group.prompt.group);
  const std::vector<size_t> members = group.members();
  const comm::Scored& scored = scored_group.scored;
  for (size_t index = 0; index < group.completions.size(); ++index) {
    const comm::Completion& completion = group.completions[index];
    const size_t member = members[index];
    const comm::Transcript transcript =
        scored.transcripts.empty()
            ? comm::Transcript{scored.prompt, scored.completions[member], "null"}
            : scored.transcripts[index];
    Json rewards;
    for (size_t i = 0; i < prepared.reward_names.size(); ++i) {
      rewards[prepared.reward_names[i]] = or_null(scored.rewards[member][i]);
    }
    Json line = {
        {"step", step},
        {"group", group.prompt.group - (is_eval ? comm::kFirstEvalGroup : 0)},
        {"member", member},
        {"part", completion.part},
        {"row", group.prompt.row},
        {"prompt", transcript.prompt},
        {"completion", transcript.completion},
        {"messages", Json::parse(transcript.messages)},
        {"prompt_ids", group.prompt_of(completion)},
        {"completion_ids", completion.ids},
        {"mask", std::vector<int>(completion.mask.begin(), completion.mask.end())},
        {"logprobs", completion.logprobs},
        {"version", completion.ids.empty() ? Json() : Json(std::ranges::min(completion.versions))},
        {"versions", completion.versions},
        {"finish", completion.stopped ? "stop" : "length"},
        {"rewards", rewards},
        {"reward", or_null(scored_group.rewards[member])},
        {"advantage", is_eval ? Json() : Json(group.advantages[index])},
    };
    if (!completion.token_advantages.empty())
      line["token_advantages"] = completion.token_advantages;
    if (transcript.error) line.update({{"finish", "error"}, {"error", *transcript.error}});
    const Json extras = Json::parse(scored.extras[member]);
    for (const auto& [name, value] : extras.items())
      line[line.contains(name) ? "extra/" + name : name] = value;
    line.emplace("columns", Json::parse(scored.columns));  // unless a reward has logged that name
    if (index == 0 && !scored.thumbnails.empty()) line.emplace("thumbnails", scored.thumbnails);
    lines += line.dump() + '\n';
  }
  return lines;
}

std::string sample_of(const comm::Demonstration& demonstration, int64_t index,
                      const nlohmann::ordered_json& metrics) {
  const std::vector<bool>& mask = demonstration.mask;
  const nlohmann::ordered_json line = {{"step", metrics["step"]},
                                       {"warmup_step", metrics["warmup_step"]},
                                       {"group", index},
                                       {"row", demonstration.row},
                                       {"prompt", demonstration.prompt},
                                       {"completion", demonstration.completion},
                                       {"prompt_ids", demonstration.prompt_ids},
                                       {"completion_ids", demonstration.completion_ids},
                                       {"mask", std::vector<int>(mask.begin(), mask.end())},
                                       {"reward", nullptr},
                                       {"advantage", nullptr}};
  return line.dump() + '\n';
}

}  // namespace cohort::run
