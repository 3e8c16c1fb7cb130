#include "run/report/diagnosis.h"

#include <fmt/format.h>
#include <algorithm>
#include <cmath>
#include <utility>

#include "run/report/metrics.h"

namespace cohort::run {
namespace {

using Json = nlohmann::ordered_json;

constexpr int64_t kPatience = 10;      // in steps, for what a sound run may show as it begins
constexpr int64_t kShortPatience = 3;  // for what it never shows

constexpr std::string_view kGoBack =
    "The learning rate is likely too high. Lower optimizer.learning_rate, and start again or go "
    "back with train --from, if there is a checkpoint from before.";

bool varies(const ScoredGroup& scored_group, size_t function) {
  std::vector<learner::Reward> scores;
  scores.reserve(scored_group.scored.rewards.size());
  for (const auto& of_member : scored_group.scored.rewards) scores.push_back(of_member[function]);
  return learner::moments(scores).std.value_or(0) > 0;
}

double largest_advantage(const Step& step) {
  double largest = 0;
  for (const comm::Group& group : step.groups) {
    for (const double advantage : group.advantages)
      largest = std::max(largest, std::abs(advantage));
    for (const comm::Completion& completion : group.completions) {
      for (const double advantage : completion.token_advantages)
        largest = std::max(largest, std::abs(advantage));
    }
  }
  return largest;
}

/// Why a step whose rewards differ has a gradient of 0, and the remedy.
std::string_view cause_of_no_gradient(const Step& step, const Config& config) {
  if (largest_advantage(step) == 0 && !config.learner.teacher.path)
    return "every advantage is 0. Check grpo.advantage and the rewards' weights.";
  if (config.learner.grpo.has_users_loss())
    return "the loss function gives none. It must be computed from logprobs, without detaching "
           "them.";
  if (config.learner.grpo.mask_truncated_completions && step.completions().cut_off > 0) {
    return "grpo.mask_truncated_completions leaves out the completions that were cut off. Raise "
           "rollout.max_completion_length, or turn that off.";
  }
  return "the loss masks or clips them all. See logprob_gap in the report, and try another "
         "grpo.correction.";
}

}  // namespace

Diagnosis::Diagnosis(const Config& config, std::vector<std::string> reward_names,
                     const nlohmann::json& history)
    : config_(config), reward_names_(std::move(reward_names)), history_(history.get<History>()) {}

std::vector<Warning> Diagnosis::add(const Step& step, const Json& metrics) {
  step_ = step.position.step;
  widen_range(step.scored_groups);
  const auto reward = number_in(metrics, "reward");
  if (reward && (!history_.best_step || *reward > history_.best_step->mean))
    history_.best_step = {step_, *reward};
  check_rewards(step, metrics);
  check_completions(metrics);
  check_gradient(step);
  check_entropy(metrics);
  history_.has_changed_weights |= step.update_totals.weights.moved > 0;
  if (step_ == config_.steps && !history_.has_changed_weights && given_.empty()) {
    warn("no change",
         "the run ends with the weights that it began with. In each step the rewards had zero "
         "variance, the loss masked every token, or the update was skipped. The report shows "
         "which.");
  }
  return std::exchange(new_, {});
}

std::vector<Warning> Diagnosis::add(const Evaluation& evaluation, const Json& metrics) {
  widen_range(evaluation.scored_groups);
  const auto mean = number_in(metrics, "eval/reward");
  if (!mean) return {};
  const double deviation = number_in(metrics, "eval/reward_std").value_or(0);
  const Score now{evaluation.step, *mean, deviation / std::sqrt(evaluation.scored_groups.size())};
  const Score best = history_.best_evaluation.value_or(now);
  if (now.mean >= best.mean) history_.best_evaluation = now;
  const bool is_beyond_chance = best.mean - now.mean > 2 * std::hypot(best.error, now.error);
  if (is_beyond_chance && share_of_range(now.mean) < share_of_range(best.mean) / 2) {
    warn("held-out reward",
         fmt::format("the held-out reward has collapsed, from {:.3g} after step {} to {:.3g}. {}{}",
                     best.mean, best.step, now.mean, kGoBack,
                     config_.checkpoint.best ? "" : " checkpoint.best keeps the best one."));
  }
  return std::exchange(new_, {});
}

void Diagnosis::check_rewards(const Step& step, const Json& metrics) {
  for (size_t i = 0; i < reward_names_.size(); ++i) {
    const auto has_variance = [&](const ScoredGroup& group) { return varies(group, i); };
    if (std::ranges::any_of(step.scored_groups, has_variance)) history_.varying.insert(i);
  }
  for (size_t i = 0; i < reward_names_.size(); ++i) {
    // A reward of weight 0 is only watched, and a penalty of cohort's own should stay at 0.
    const RewardConfig& reward = config_.reward(i);
    if (reward.weight == 0 || reward.source.function.starts_with("cohort.penalties:")) continue;
    const std::string kind = "constant reward " + reward_names_[i];
    if (!lasts(kind, !history_.varying.contains(i), kPatience) || history_.varying.empty())
      continue;
    const auto mean = number_in(metrics, fmt::format("rewards/{}/mean", reward_names_[i]));
    if (!mean && i == config_.rewards.size()) continue;  // an agent that leaves the scoring to them
    warn(kind, fmt::format(
                   "the reward {} has not differed within any group in {} steps (its mean is {}), "
                   "so the model learns from the others alone. Either the function is at fault, "
                   "which check --completion shows, or the rows are too hard or too easy for it.",
                   reward_names_[i], streaks_[kind], mean ? fmt::format("{:.3g}", *mean) : "None"));
  }
  const auto completions = config_.rollout.prompts_per_step * config_.rollout.num_generations;
  if (lasts("failures", 4 * metrics["reward_failures"].get<int64_t>() >= completions,
            kShortPatience)) {
    warn("failures",
         "a reward or an episode keeps failing on a quarter of the completions or more, which by "
         "default the model learns to avoid. Fix what logs/text-worker.log shows, or set on_error "
         "to skip if they are not the model's doing.");
  }
  if (config_.learner.teacher.path) return;  // which gives a signal whatever the rewards are
  if (metrics["reward"].is_null() && metrics["reward_failures"] == 0) {
    warn("no reward",
         "every reward returned None, so there was nothing to learn from. See what they make of a "
         "right answer, as check --completion does for a config.");
  }
  check_zero_variance(metrics);
}

void Diagnosis::check_zero_variance(const Json& metrics) {
  const std::string kind = "zero variance";
  const double reward = number_in(metrics, "reward").value_or(0);
  const bool is_learnt = !history_.varying.empty() && share_of_range(reward) > 0.9;
  if (!lasts(kind, metrics["frac_reward_zero_std"] == 1 && !is_learnt, patience_or_whole_run()))
    return;
  std::string advice =
      "Try the rewards on a right answer, as check --completion does for a config. If they are "
      "sound, give partial "
      "credit, put an example in the prompt, add a warmup, or start from a stronger model.";
  if (number_in(metrics, "completions/clipped_ratio") >= 0.5)
    advice =
        "Most completions are cut off, which a higher rollout.max_completion_length may fix. " +
        advice;
  if (const auto& best = history_.best_step;
      best && !history_.varying.empty() &&
      share_of_range(best->mean) - share_of_range(reward) > 0.25) {
    advice = fmt::format("The reward has fallen from {:.3g} in step {} to {:.3g}. {}", best->mean,
                         best->step, reward, kGoBack);
  }
  warn(kind, fmt::format("since step {} the rewards have not differed within any group, so they "
                         "have zero variance and give no learning signal. {}",
                         step_ - streaks_[kind] + 1, advice));
}

void Diagnosis::check_completions(const Json& metrics) {
  if (lasts("cut off", number_in(metrics, "completions/clipped_ratio") >= 0.9, kPatience)) {
    warn("cut off",
         fmt::format("for {} steps nearly every completion has been cut off at {} tokens, so the "
                     "rewards see unfinished answers. Raise rollout.max_completion_length. If the "
                     "model never stops, set {}rollout.stop.",
                     kPatience, config_.rollout.max_completion_length,
                     config_.data.chat == true ? "" : "data.chat: true for a chat model, or "));
  }
  if (metrics.value("tools/call_frequency", 1.0) == 0) {
    warn("no tool call",
         "no episode called a tool. See in samples.jsonl whether the model skips them, or writes "
         "its calls in a form that needs another rollout.tool_parser.");
  }
  if (metrics.value("tools/failure_frequency", 0.0) == 1) {
    warn("failed tool calls",
         "every call of a tool failed. See the errors in samples.jsonl, and any traceback in "
         "logs/text-worker.log.");
  }
}

void Diagnosis::check_gradient(const Step& step) {
  const UpdateTotals& totals = step.update_totals;
  const bool has_signal =
      config_.learner.teacher.path ||
      std::ranges::any_of(step.scored_groups, &ScoredGroup::has_reward_variance);
  if (!has_signal) return;  // check_zero_variance() tells of these steps
  const int64_t patience = std::min(kShortPatience, patience_or_whole_run());

  // The backward pass begins with about this much at a token's logit, and later values are smaller.
  const double largest = totals.token_weight * totals.loss_scale * largest_advantage(step);
  constexpr double kSmallestNormalFp16 = 0x1p-14;
  const bool underflows = config_.precision == policy::Precision::kFp16Mixed &&
                          totals.sums.tokens > 0 && largest > 0 &&
                          (largest < kSmallestNormalFp16 || totals.grad_norm == 0);
  if (lasts("underflow", underflows, patience)) {
    warn("underflow",
         fmt::format("the gradients underflow in fp16, as the loss scale of {:g} is too low. Leave "
                     "out precision.loss_scale and precision.initial_scale_power, or use "
                     "precision.mode: bf16-mixed.",
                     totals.loss_scale));
  }
  if (lasts("no gradient", totals.grad_norm == 0 && !underflows, patience)) {
    warn("no gradient",
         fmt::format("no token has a gradient, as {}", cause_of_no_gradient(step, config_)));
  }
  const bool is_stuck = totals.grad_norm > 0 && !totals.skipped() && totals.weights.moved == 0;
  if (lasts("no update", is_stuck, patience)) {
    warn("no update",
         fmt::format("there is a gradient, but no weight changes at a learning rate of "
                     "{:g}. Raise optimizer.learning_rate.",
                     totals.learning_rate));
  }
}

void Diagnosis::check_entropy(const Json& metrics) {
  const auto entropy = number_in(metrics, "entropy");
  const auto reward = number_in(metrics, "reward");
  if (!entropy || !reward) return;
  const double first = *(history_.first_entropy = history_.first_entropy.value_or(*entropy));
  // Entropy also falls to 0 as a task is learnt, so it counts only beside a poor reward.
  const bool is_poor = share_of_range(*reward) < 0.5;
  const bool has_collapsed = *entropy < first / 10 && metrics["frac_reward_zero_std"] >= 0.75;
  if (lasts("low entropy", has_collapsed && is_poor, kShortPatience)) {
    warn("low entropy",
         fmt::format(
             "the entropy has collapsed, from {:.3g} to {:.3g}, while the reward is poor. The "
             "model repeats itself, and so finds no better answer. {}",
             first, *entropy, kGoBack));
  }
  if (lasts("high entropy", *entropy > (2 * first) + 2 && is_poor, kShortPatience)) {
    warn("high entropy",
         fmt::format("the entropy has jumped from {:.3g} to {:.3g}, so the model writes noise. {}",
                     first, *entropy, kGoBack));
  }
}

bool Diagnosis::lasts(const std::string& kind, bool holds, int64_t patience) {
  int64_t& streak = streaks_[kind];
  streak = holds ? streak + 1 : 0;
  return streak >= patience;
}

int64_t Diagnosis::patience_or_whole_run() const { return std::min(kPatience, config_.steps); }

void Diagnosis::warn(const std::string& kind, const std::string& text) {
  if (given_.insert(kind).second) new_.push_back({kind, text});
}

void Diagnosis::widen_range(const std::vector<ScoredGroup>& scored_groups) {
  for (const ScoredGroup& scored_group : scored_groups) {
    for (const learner::Reward reward : scored_group.rewards) {
      if (!reward) continue;
      history_.worst = std::min(history_.worst.value_or(*reward), *reward);
      history_.best = std::max(history_.best, reward);
    }
  }
}

double Diagnosis::share_of_range(double reward) const {
  const double range = history_.best.value_or(0) - history_.worst.value_or(0);
  return range > 0 ? (reward - history_.worst.value_or(0)) / range : 0;
}

}  // namespace cohort::run
