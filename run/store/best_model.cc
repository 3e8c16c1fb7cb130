#include "run/store/best_model.h"

#include <fmt/format.h>
#include <algorithm>
#include <regex>
#include <tuple>

#include "base/errors.h"
#include "run/store/resume.h"

namespace cohort::run {

bool beats(const std::optional<Best>& best, const std::string& metric, double value) {
  static const std::regex lower_is_better(
      R"((eval/)?(loss|kl|grad_norm|\w+_time|(lost|skipped)_updates|reward_failures)"
      R"(|(time|logprob_gap)/\w+|completions/clipped_ratio|teacher/kl|tools/failure_frequency))");
  if (!best || best->metric != metric) return true;
  return std::regex_match(metric, lower_is_better) ? value < best->value : value > best->value;
}

bool has_same_scores(const Checkpoint& earlier, const Config& config, const Inputs& inputs) {
  const comm::TextDigests& before = earlier.inputs.text;
  const auto evaluation_of = [&](const Config& each) {
    std::vector<std::string> sources;  // by their names, where the checkpoint has no digest
    for (const comm::DataSource& source : each.data.eval) {
      if (!before.eval.empty()) break;
      sources.push_back(std::filesystem::path(source.path).filename().string() +
                        source.split.value_or(""));
    }
    return std::tuple(sources, each.data.max_eval_rows, each.rollout.eval_generations,
                      each.rollout.eval_temperature, each.eval.pass_reward,
                      each.eval.pass_threshold);
  };
  const auto is_of_rewards = [](const SettingChange& change) {
    return change.key.starts_with("rewards");
  };
  return evaluation_of(earlier.config) == evaluation_of(config) &&
         !has_changed(before.eval, inputs.text.eval) &&
         std::ranges::none_of(changed_settings(earlier.config, config), is_of_rewards) &&
         !have_rewards_changed(earlier, inputs);
}

void refuse_foreign_best(const Config& config, const std::filesystem::path& run) {
  const std::filesystem::path folder = run / "best";
  if (!config.checkpoint.best || !std::filesystem::exists(folder) || read_best(folder)) return;
  throw BadInput(
      fmt::format("checkpoint.best would replace {}, which no run has written. Move that away.",
                  folder.string()));
}

}  // namespace cohort::run
