#include "run/metrics.h"

#include <fmt/format.h>
#include <algorithm>
#include <map>
#include <span>

namespace cohort::run {
namespace {

using Json = nlohmann::ordered_json;

using Texts = std::vector<const GroupText*>;

Texts texts_in(std::initializer_list<std::span<const GroupText>> lists) {
  Texts texts;
  for (const auto list : lists) {
    for (const GroupText& text : list) texts.push_back(&text);
  }
  return texts;
}

learner::Moments moments_of_rewards(const Texts& texts) {
  std::vector<learner::Reward> totals;
  for (const GroupText* text : texts)
    totals.insert(totals.end(), text->rewards.begin(), text->rewards.end());
  return learner::moments(totals);
}

void add_rewards(Json& line, const Texts& texts, const std::vector<std::string>& names) {
  const learner::Moments total = moments_of_rewards(texts);
  line["reward"] = or_null(total.mean);
  line["reward_std"] = or_null(total.std);
  for (size_t i = 0; i < names.size(); ++i) {
    std::vector<learner::Reward> all;
    for (const GroupText* text : texts) {
      for (const auto& scores : text->scored.rewards) all.push_back(scores[i]);
    }
    const learner::Moments scores = learner::moments(all);
    line[fmt::format("rewards/{}/mean", names[i])] = or_null(scores.mean);
    line[fmt::format("rewards/{}/std", names[i])] = or_null(scores.std);
  }
}

/// The failures, and the mean of each metric that rewards logged.
void add_reports(Json& line, const Texts& texts) {
  int64_t failures = 0;
  std::map<std::string, std::vector<learner::Reward>> logged;
  for (const GroupText* text : texts) {
    failures += text->failures;
    for (const auto& [name, value] : text->scored.metrics) logged[name].emplace_back(value);
  }
  line["reward_failures"] = failures;
  for (const auto& [name, values] : logged) {
    line[line.contains(name) || name.starts_with("eval/") ? "extra/" + name : name] =
        or_null(learner::moments(values).mean);
  }
}

/// What on_error gives a failed call is no pass.
int64_t count_passing(const comm::Scored& scored, size_t function, double threshold) {
  std::vector<bool> passes(scored.rewards.size());
  for (size_t i = 0; i < passes.size(); ++i) passes[i] = scored.rewards[i][function] >= threshold;
  for (const comm::RewardFault& fault : scored.faults) {
    for (size_t i = fault.first; i < fault.end && fault.reward == function; ++i) passes[i] = false;
  }
  return std::count(passes.begin(), passes.end(), true);
}

/// The chance that k of a group's completions, drawn without replacement, hold one that passes.
void add_passes(Json& line, const Texts& texts, size_t function, const Config& config) {
  const int64_t members = config.rollout.eval_generations;
  for (int64_t k = 1;; k = std::min(2 * k, members)) {
    double sum = 0;
    for (const GroupText* text : texts) {
      const int64_t failing =
          members - count_passing(text->scored, function, config.eval.pass_threshold);
      double all_fail = 1;
      for (int64_t i = 0; i < k; ++i)
        all_fail *= static_cast<double>(failing - i) / static_cast<double>(members - i);
      sum += 1 - all_fail;
    }
    line[fmt::format("pass@{}", k)] = sum / static_cast<double>(texts.size());
    if (k == members) return;
  }
}

}  // namespace

Json metrics_of(const Step& step, const comm::Prepared& prepared, const Config& config) {
  const Position& position = step.position;
  const Learned& learned = step.learned;
  const comm::Trained& sums = learned.sums;
  const auto only_if = [](bool exists, double value) { return exists ? Json(value) : Json(); };
  const CompletionTotals completions = step.completions();
  const learner::GrpoOptions& grpo = config.learner.grpo;
  const auto token_passes =
      static_cast<double>(std::max<int64_t>(1, learned.loss_tokens * grpo.num_iterations));
  const auto flat_groups =
      std::ssize(step.texts) - std::ranges::count_if(step.texts, &GroupText::teaches);
  const Texts sampled = texts_in({step.texts, step.replaced});
  Json line = {{"step", position.step},
               {"updates", position.updates},
               {"epoch", static_cast<double>(position.cursor) / static_cast<double>(prepared.rows)},
               {"num_tokens", position.tokens}};
  add_rewards(line, texts_in({step.texts}), prepared.reward_names);
  line.update(Json{
      {"frac_reward_zero_std",
       static_cast<double>(flat_groups) / static_cast<double>(step.texts.size())},
      {"loss", sums.loss * learned.token_weight / static_cast<double>(grpo.updates_per_step())},
      {"grad_norm", learned.grad_norm},
      {"learning_rate", learned.learning_rate},
      {"entropy", completions.entropy / completions.tokens},
      {"kl", only_if(grpo.beta != 0, sums.kl / token_passes)},
      {"clip_ratio/region_mean", sums.clipped / token_passes},
      {"completions/mean_length", completions.tokens / completions.count},
      {"completions/max_length", completions.longest},
      {"completions/clipped_ratio", completions.cut_off / completions.count},
      {"logprob_gap/mean", only_if(sums.tokens > 0, sums.gap / sums.tokens)},
      {"logprob_gap/max", only_if(sums.tokens > 0, sums.gap_max)},
      {"staleness/max", position.step - 1 - completions.oldest_version},
      {"loss_scale",
       only_if(config.precision == policy::Precision::kFp16Mixed, learned.loss_scale)},
      {"skipped_updates", position.skipped_updates},
      {"lost_updates",
       only_if(learned.weights.meant > 0, learned.weights.lost / learned.weights.meant)},
      {"visible_updates",
       only_if(learned.weights.moved > 0, learned.weights.visible / learned.weights.moved)},
      {"dropped_rows", position.cursor - position.groups},
      {"sync/bytes", step.sync_bytes},
      {"step_time", step.times.step},
      {"time/rollout", step.times.rollout},
      {"time/reward", step.times.reward},
      {"time/learn", step.times.learn},
      {"time/sync", step.times.sync},
      {"tokens_per_second", completions.tokens / step.times.step},
  });
  if (grpo.dynamic_sampling > 0) {
    line["dynamic_sampling/replaced"] = step.replaced.size();
    line["dynamic_sampling/reward"] = or_null(moments_of_rewards(sampled).mean);
  }
  add_reports(line, sampled);
  return line;
}

Json metrics_of(const Evaluation& evaluation, const comm::Prepared& prepared,
                const Config& config) {
  constexpr size_t kMaxSources = 100;  // a column with more holds ids, not sources
  const auto& names = prepared.reward_names;
  const size_t judge =
      std::ranges::find(names, config.eval.pass_reward.value_or(names.front())) - names.begin();
  const auto scores_of = [&](const Texts& texts) {
    Json scores = {{"rows", texts.size()}};
    add_rewards(scores, texts, names);
    add_passes(scores, texts, judge, config);
    add_reports(scores, texts);
    return scores;
  };
  const Texts all = texts_in({evaluation.texts});
  const CompletionTotals& completions = evaluation.completions;
  Json whole = scores_of(all);
  whole["completions/mean_length"] = completions.tokens / completions.count;
  whole["completions/clipped_ratio"] = completions.cut_off / completions.count;
  Json line;
  for (const auto& [name, value] : whole.items()) line["eval/" + name] = value;

  std::map<std::string, Texts> by_source;
  for (const GroupText* text : all) {
    if (const auto& source = text->scored.data_source) by_source[*source].push_back(text);
  }
  if (by_source.size() > kMaxSources) return line;
  for (const auto& [source, texts] : by_source) {
    const Json scores = scores_of(texts);
    for (const auto& [name, value] : scores.items())
      line.emplace(fmt::format("eval/{}/{}", source, name), Json(value));
  }
  return line;
}

}  // namespace cohort::run
