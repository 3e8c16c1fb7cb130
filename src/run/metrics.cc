#include "run/metrics.h"

#include <algorithm>
#include <format>

namespace cohort::run {
namespace {

using Json = nlohmann::ordered_json;

Json or_null(const std::optional<double>& value) { return value ? Json(*value) : Json(); }

void add_rewards(Json& line, const Step& step, const std::vector<std::string>& names) {
  std::vector<learner::Reward> totals;
  std::vector<std::vector<learner::Reward>> by_function(names.size());
  double flat_groups = 0;
  for (const GroupText& text : step.texts) {
    totals.insert(totals.end(), text.rewards.begin(), text.rewards.end());
    for (const auto& scores : text.scored.rewards) {
      for (size_t i = 0; i < names.size(); ++i) by_function[i].push_back(scores[i]);
    }
    if (learner::moments(text.rewards).std.value_or(0) == 0) ++flat_groups;
  }
  const learner::Moments total = learner::moments(totals);
  line["reward"] = or_null(total.mean);
  line["reward_std"] = or_null(total.std);
  for (size_t i = 0; i < names.size(); ++i) {
    const learner::Moments scores = learner::moments(by_function[i]);
    line[std::format("rewards/{}/mean", names[i])] = or_null(scores.mean);
    line[std::format("rewards/{}/std", names[i])] = or_null(scores.std);
  }
  line["frac_reward_zero_std"] = flat_groups / static_cast<double>(step.texts.size());
}

struct CompletionTotals {
  double count = 0;
  double tokens = 0;
  double entropy = 0;
  double cut_off = 0;
  size_t longest = 0;
  int64_t oldest_version = std::numeric_limits<int64_t>::max();
};

CompletionTotals total_completions(const Step& step) {
  CompletionTotals totals;
  for (const comm::Group& group : step.groups) {
    for (const comm::Completion& completion : group.completions) {
      ++totals.count;
      totals.tokens += static_cast<double>(completion.ids.size());
      totals.entropy += completion.entropy;
      totals.cut_off += completion.stopped ? 0 : 1;
      totals.longest = std::max(totals.longest, completion.ids.size());
      totals.oldest_version =
          std::min(totals.oldest_version, std::ranges::min(completion.versions));
    }
  }
  return totals;
}

}  // namespace

Json metrics_of(const Step& step, const comm::Prepared& task, const Config& config) {
  const Position& position = step.position;
  const Learned& learned = step.learned;
  const comm::Trained& sums = learned.sums;
  const auto only_if = [](bool exists, double value) { return exists ? Json(value) : Json(); };
  const CompletionTotals completions = total_completions(step);
  Json line = {{"step", position.step},
               {"updates", position.updates},
               {"epoch", static_cast<double>(position.cursor) / static_cast<double>(task.rows)},
               {"num_tokens", position.tokens}};
  add_rewards(line, step, task.reward_names);
  line.update(Json{
      {"loss", sums.loss * learned.token_weight},
      {"grad_norm", learned.grad_norm},
      {"learning_rate", learned.learning_rate},
      {"entropy", completions.entropy / completions.tokens},
      {"kl", only_if(config.learner.grpo.beta != 0, sums.kl * learned.token_weight)},
      {"clip_ratio/region_mean", sums.clipped * learned.token_weight},
      {"completions/mean_length", completions.tokens / completions.count},
      {"completions/max_length", completions.longest},
      {"completions/clipped_ratio", completions.cut_off / completions.count},
      {"logprob_gap/mean", only_if(sums.tokens > 0, sums.gap / sums.tokens)},
      {"logprob_gap/max", only_if(sums.tokens > 0, sums.gap_max)},
      {"staleness/max", position.step - 1 - completions.oldest_version},
      {"loss_scale",
       only_if(config.precision == policy::Precision::kFp16Mixed, learned.loss_scale)},
      {"skipped_updates", position.skipped_updates},
      {"dropped_rows", position.cursor - position.groups},
      {"sync/bytes", step.sync_bytes},
      {"step_time", step.times.step},
      {"time/rollout", step.times.rollout},
      {"time/reward", step.times.reward},
      {"time/learn", step.times.learn},
      {"time/sync", step.times.sync},
      {"tokens_per_second", completions.tokens / step.times.step},
  });
  return line;
}

std::vector<Json> samples_of(const Step& step, const comm::Prepared& task, size_t groups) {
  std::vector<Json> lines;
  for (size_t index = 0; index < std::min(groups, step.groups.size()); ++index) {
    const comm::Group& group = step.groups[index];
    const GroupText& text = step.texts[index];
    for (size_t member = 0; member < group.completions.size(); ++member) {
      const comm::Completion& completion = group.completions[member];
      Json rewards;
      for (size_t i = 0; i < task.reward_names.size(); ++i) {
        rewards[task.reward_names[i]] = or_null(text.scored.rewards[member][i]);
      }
      lines.push_back({
          {"step", step.position.step},
          {"group", group.prompt.group},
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
          {"advantage", group.advantages[member]},
      });
    }
  }
  return lines;
}

}  // namespace cohort::run
