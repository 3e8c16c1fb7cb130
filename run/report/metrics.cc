#include "run/report/metrics.h"

#include <fmt/format.h>
#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <span>

namespace cohort::run {
namespace {

using Json = nlohmann::ordered_json;

using ScoredGroups = std::vector<const ScoredGroup*>;

ScoredGroups concatenate_groups(std::initializer_list<std::span<const ScoredGroup>> lists) {
  ScoredGroups groups;
  for (const auto list : lists) {
    for (const ScoredGroup& scored_group : list) groups.push_back(&scored_group);
  }
  return groups;
}

learner::Moments moments_of_rewards(const ScoredGroups& groups) {
  std::vector<learner::Reward> totals;
  for (const ScoredGroup* scored_group : groups)
    totals.insert(totals.end(), scored_group->rewards.begin(), scored_group->rewards.end());
  return learner::moments(totals);
}

void add_rewards(Json& line, const ScoredGroups& groups, const std::vector<std::string>& names) {
  const learner::Moments total = moments_of_rewards(groups);
  line["reward"] = or_null(total.mean);
  line["reward_std"] = or_null(total.std);
  for (size_t i = 0; i < names.size(); ++i) {
    std::vector<learner::Reward> all;
    for (const ScoredGroup* scored_group : groups) {
      for (const auto& scores : scored_group->scored.rewards) all.push_back(scores[i]);
    }
    const learner::Moments scores = learner::moments(all);
    line[fmt::format("rewards/{}/mean", names[i])] = or_null(scores.mean);
    line[fmt::format("rewards/{}/std", names[i])] = or_null(scores.std);
  }
}

constexpr size_t kMaxSources = 100;  // a column with more holds ids, not sources

std::map<std::string, ScoredGroups> by_source(const ScoredGroups& all) {
  std::map<std::string, ScoredGroups> sources;
  for (const ScoredGroup* scored_group : all) {
    if (const auto& source = scored_group->scored.data_source)
      sources[*source].push_back(scored_group);
  }
  if (sources.size() > kMaxSources) sources.clear();
  return sources;
}

void add_sources(Json& line, const ScoredGroups& all, const std::vector<std::string>& names,
                 std::set<std::string>& known) {
  for (const auto& [source, groups] : by_source(all)) {
    if (known.size() < kMaxSources) known.insert(source);
    if (!known.contains(source)) continue;
    const auto count = static_cast<double>(groups.size());
    const auto varying =
        static_cast<double>(std::ranges::count_if(groups, &ScoredGroup::has_reward_variance));
    Json own = {{"share", count / static_cast<double>(all.size())}};
    add_rewards(own, groups, names);
    own["frac_reward_zero_std"] = 1 - (varying / count);
    for (const auto& [name, value] : own.items())
      line[fmt::format("sources/{}/{}", source, name)] = value;
  }
}

/// A loss in Python may fill in a metric for which cohort has no value, such as the clipped share.
void add_means(Json& line, const std::vector<comm::MetricSum>& parts) {
  std::map<std::string, std::pair<double, double>> sums;
  for (const auto& [name, sum, count] : parts) {
    sums[name].first += sum;
    sums[name].second += count;
  }
  for (const auto& [name, sum] : sums) {
    const bool is_taken = !line.value(name, Json()).is_null() || name.starts_with("eval/");
    line[is_taken ? "extra/" + name : name] = sum.first / sum.second;
  }
}

/// Turns and tool calls for each episode, and the share of those calls that failed.
void add_turns(Json& line, const ScoredGroups& groups) {
  comm::Transcript sums;
  double episodes = 0;
  for (const ScoredGroup* scored_group : groups) {
    if (scored_group->scored.transcripts.empty()) return;
    episodes += static_cast<double>(scored_group->rewards.size());
    for (const comm::Transcript& transcript : scored_group->scored.transcripts) {
      sums.turns += transcript.turns;
      sums.has_tools |= transcript.has_tools;
      sums.calls += transcript.calls;
      sums.failed_calls += transcript.failed_calls;
    }
  }
  line["turns/mean"] = static_cast<double>(sums.turns) / episodes;
  if (!sums.has_tools) return;
  line["tools/call_frequency"] = static_cast<double>(sums.calls) / episodes;
  line["tools/failure_frequency"] =
      static_cast<double>(sums.failed_calls) / std::max(1.0, static_cast<double>(sums.calls));
}

/// The busiest expert's tokens over the mean of its layer, and the share of experts that had none.
void add_expert_loads(Json& line, const std::vector<std::vector<int64_t>>& layers) {
  if (layers.empty()) return;
  std::optional<double> busiest;
  double unused = 0;
  for (const std::vector<int64_t>& loads : layers) {
    const auto count = static_cast<double>(loads.size());
    const auto tokens = static_cast<double>(std::reduce(loads.begin(), loads.end()));
    if (tokens == 0) continue;
    busiest = std::max(busiest.value_or(0),
                       static_cast<double>(std::ranges::max(loads)) * count / tokens);
    unused += static_cast<double>(std::ranges::count(loads, 0)) / count;
  }
  line["experts/max_load"] = or_null(busiest);
  line["experts/unused"] = busiest ? Json(unused / static_cast<double>(layers.size())) : Json();
}

/// The failures, and the mean of each metric that rewards logged. In the items that a reward
/// returns beside its score, a failure counts as the lowest of 0 and the others.
void add_reports(Json& line, const ScoredGroups& groups, const std::vector<std::string>& names) {
  int64_t failures = 0;
  std::vector<size_t> failures_of(names.size());
  std::map<std::string, std::vector<learner::Reward>> logged;
  for (const ScoredGroup* scored_group : groups) {
    failures += scored_group->failures;
    for (const comm::RewardFault& fault : scored_group->scored.faults)
      failures_of[fault.reward] += fault.end - fault.first;
    for (const auto& [name, value] : scored_group->scored.metrics) logged[name].emplace_back(value);
  }
  line["reward_failures"] = failures;
  for (auto& [name, values] : logged) {
    const learner::Reward floor = std::min<learner::Reward>(0, std::ranges::min(values));
    for (size_t i = 0; i < names.size(); ++i) {
      if (name.starts_with(fmt::format("rewards/{}/", names[i])))
        values.insert(values.end(), failures_of[i], floor);
    }
    line[line.contains(name) || name.starts_with("eval/") ? "extra/" + name : name] =
        or_null(learner::moments(values).mean);
  }
}

/// Counts the completions that reach the threshold. A failed call never passes, whatever score
/// on_error gave it.
int64_t count_passing(const comm::Scored& scored, size_t function, double threshold) {
  std::vector<bool> passes(scored.rewards.size());
  for (size_t i = 0; i < passes.size(); ++i) passes[i] = scored.rewards[i][function] >= threshold;
  for (const comm::RewardFault& fault : scored.faults) {
    for (size_t i = fault.first; i < fault.end && fault.reward == function; ++i) passes[i] = false;
  }
  return std::count(passes.begin(), passes.end(), true);
}

/// Adds pass@k for k = 1, 2, 4, ... and the group's size: the chance that at least one of k
/// completions, chosen from a group without replacement, passes.
void add_pass_at_k(Json& line, std::string_view prefix, const ScoredGroups& groups, size_t function,
                   const Config& config) {
  const int64_t members = config.rollout.eval_generations;
  for (int64_t k = 1;; k = std::min(2 * k, members)) {
    double sum = 0;
    for (const ScoredGroup* scored_group : groups) {
      const int64_t failing =
          members - count_passing(scored_group->scored, function, config.eval.pass_threshold);
      double all_fail = 1;
      for (int64_t i = 0; i < k; ++i)
        all_fail *= static_cast<double>(failing - i) / static_cast<double>(members - i);
      sum += 1 - all_fail;
    }
    line[fmt::format("{}pass@{}", prefix, k)] = sum / static_cast<double>(groups.size());
    if (k == members) return;
  }
}

}  // namespace

Json metrics_of(const Step& step, const comm::Prepared& prepared, const RunPlan& plan,
                MetricsHistory& history) {
  const Position& position = step.position;
  const UpdateTotals& learned = step.update_totals;
  const comm::Trained& sums = learned.sums;
  const auto only_if = [](bool exists, double value) { return exists ? Json(value) : Json(); };
  const CompletionTotals completions = step.completions();
  const learner::GrpoOptions& grpo = plan.learner.grpo;
  const auto token_passes = static_cast<double>(std::max<int64_t>(1, learned.loss_tokens));
  const auto zero_variance_groups =
      std::ssize(step.scored_groups) -
      std::ranges::count_if(step.scored_groups, &ScoredGroup::has_reward_variance);
  const std::vector<ScoredGroup> kept = count_failures(step.scored_groups, plan, history.floors);
  const std::vector<ScoredGroup> replaced = count_failures(step.replaced, plan, history.floors);
  const ScoredGroups sampled = concatenate_groups({kept, replaced});
  Json line = {{"step", position.step},
               {"updates", position.updates},
               {"epoch", static_cast<double>(position.cursor) / static_cast<double>(prepared.rows)},
               {"num_tokens", position.tokens}};
  add_rewards(line, concatenate_groups({kept}), prepared.reward_names);
  line.update(Json{
      {"frac_reward_zero_std",
       static_cast<double>(zero_variance_groups) / static_cast<double>(step.scored_groups.size())},
      {"loss", sums.loss / static_cast<double>(plan.updates_in(position.step))},
      {"grad_norm", learned.grad_norm},
      {"learning_rate", learned.learning_rate},
      {"entropy", completions.entropy / completions.tokens},
      {"kl", nullptr},  // this and the next keep their places for the objective's metrics
      {"clip_ratio/region_mean", nullptr},
      {"completions/mean_length", completions.tokens / completions.count},
      {"completions/max_length", completions.longest},
      {"completions/clipped_ratio", completions.cut_off / completions.count},
      {"logprob_gap/mean", only_if(sums.gap_tokens > 0, sums.gap / sums.gap_tokens)},
      {"logprob_gap/max", only_if(sums.gap_tokens > 0, sums.gap_max)},
      {"staleness/max", std::max<int64_t>(0, position.step - 1 - completions.oldest_version)},
      {"loss_scale", only_if(plan.precision == policy::Precision::kFp16Mixed, learned.loss_scale)},
      {"skipped_updates", position.skipped_updates},
      {"lost_updates",
       only_if(learned.weights.attempted > 0, learned.weights.lost / learned.weights.attempted)},
      {"visible_updates",
       only_if(learned.weights.moved > 0, learned.weights.visible / learned.weights.moved)},
      {"dropped_rows", position.dropped_rows()},
      {"sync/bytes", step.sync_bytes},
      {"step_time", step.times.step},
      {"time/rollout", step.times.rollout},
      {"time/reward", step.times.reward},
      {"time/reward_wait", step.times.reward_wait},
      {"time/learn", step.times.learn},
      {"time/sync", step.times.sync},
      {"tokens_per_second", completions.tokens / step.times.step},
  });
  for (const auto& [name, sum] : sums.metrics) line[name] = sum / token_passes;
  add_expert_loads(line, sums.expert_loads);
  add_turns(line, concatenate_groups({step.scored_groups}));
  if (grpo.dynamic_sampling > 0) {
    line["dynamic_sampling/replaced"] = step.replaced.size();
    line["dynamic_sampling/reward"] = or_null(moments_of_rewards(sampled).mean);
  }
  add_sources(line, sampled, prepared.reward_names, history.sources);
  add_means(line, sums.means);
  add_reports(line, sampled, prepared.reward_names);
  return line;
}

Json warmup_metrics_of(const Step& step, const Config& config) {
  const UpdateTotals& learned = step.update_totals;
  return {{"step", last_line_of(step.position.step)},
          {"warmup_step", step.position.step - config.first_step()},
          {"warmup/loss", learned.sums.loss},
          {"warmup/grad_norm", learned.grad_norm},
          {"warmup/learning_rate", learned.learning_rate},
          {"warmup/tokens", learned.loss_tokens},
          {"warmup/skipped_updates", step.position.skipped_updates},
          {"warmup/dropped_rows", step.position.dropped_rows()},
          {"warmup/step_time", step.times.step}};
}

Json metrics_of(const Evaluation& evaluation, const comm::Prepared& prepared, const Config& config,
                MetricsHistory& history) {
  const auto& names = prepared.reward_names;
  const auto& named = config.eval.pass_reward;
  const size_t pass_reward = named ? std::ranges::find(names, *named) - names.begin() : 0;
  const auto scores_of = [&](const ScoredGroups& groups) {
    Json scores = {{"rows", groups.size()}};
    add_rewards(scores, groups, names);
    if (!names.empty()) add_pass_at_k(scores, "", groups, pass_reward, config);
    for (size_t i = 0; i < names.size(); ++i) {
      if (!named || i == pass_reward)
        add_pass_at_k(scores, fmt::format("rewards/{}/", names[i]), groups, i, config);
    }
    add_reports(scores, groups, names);
    return scores;
  };
  const std::vector<ScoredGroup> rows =
      count_failures(evaluation.scored_groups, config, history.floors);
  const ScoredGroups all = concatenate_groups({rows});
  const CompletionTotals& completions = evaluation.completions;
  Json whole = scores_of(all);
  whole["completions/mean_length"] = completions.tokens / completions.count;
  whole["completions/clipped_ratio"] = completions.cut_off / completions.count;
  add_turns(whole, all);
  Json line;
  for (const auto& [name, value] : whole.items()) line["eval/" + name] = value;

  for (const auto& [source, groups] : by_source(all)) {
    const Json scores = scores_of(groups);
    for (const auto& [name, value] : scores.items())
      line.emplace(fmt::format("eval/{}/{}", source, name), Json(value));
  }
  return line;
}

std::optional<double> number_in(const Json& metrics, const std::string& name) {
  const auto found = metrics.find(name);
  if (found == metrics.end() || !found->is_number() || !std::isfinite(found->get<double>()))
    return {};
  return found->get<double>();
}

}  // namespace cohort::run
