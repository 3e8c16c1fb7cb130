#include "run/store/best_model.h"

#include <fmt/format.h>
#include <regex>

#include "base/errors.h"

namespace cohort::run {

bool beats(const std::optional<Best>& best, const std::string& metric, double value) {
  static const std::regex lower_is_better(
      R"((eval/)?(loss|kl|grad_norm|\w+_time|(lost|skipped)_updates|reward_failures)"
      R"(|(time|logprob_gap)/\w+|completions/clipped_ratio|teacher/kl|tools/failure_frequency))");
  if (!best || best->metric != metric) return true;
  return std::regex_match(metric, lower_is_better) ? value < best->value : value > best->value;
}

void refuse_foreign_best(const Config& config, const std::filesystem::path& run) {
  const std::filesystem::path folder = run / "best";
  if (!config.checkpoint.best || !std::filesystem::exists(folder) || read_best(folder)) return;
  throw BadInput(
      fmt::format("checkpoint.best would replace {}, which no run has written. Move that away.",
                  folder.string()));
}

}  // namespace cohort::run
