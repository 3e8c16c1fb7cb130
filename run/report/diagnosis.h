#pragma once

#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "base/json_file.h"
#include "run/config/config.h"
#include "run/config/step.h"

namespace cohort::run {

/// Something that keeps a run from learning.
struct Warning {
  std::string kind;  // a run gets each kind once
  std::string text;  // what is seen, its likely cause, and the remedy
};

/// Watches a run's steps and evaluations for the usual ways of not learning. docs/metrics.md lists
/// the rules.
class Diagnosis {
 public:
  /// `history` is what history() returned in an earlier launch or in the trunk, or {}.
  Diagnosis(const Config& config, std::vector<std::string> reward_names,
            const nlohmann::json& history);

  [[nodiscard]] nlohmann::json history() const { return history_; }

  /// Each returns the warnings that are new.
  std::vector<Warning> add(const Step& step, const nlohmann::ordered_json& metrics);
  std::vector<Warning> add(const Evaluation& evaluation, const nlohmann::ordered_json& metrics);

 private:
  /// A step's mean reward, or an evaluation's with its standard error.
  struct Score {
    int64_t step = 0;
    double mean = 0;
    double error = 0;
    NLOHMANN_DEFINE_TYPE_INTRUSIVE(Score, step, mean, error)
  };

  /// What later steps are judged against.
  struct History {
    std::set<size_t> varying;  // the rewards that have differed within a group
    learner::Reward worst;     // of any completion
    learner::Reward best;
    std::optional<double> first_entropy;
    std::optional<Score> best_step;
    std::optional<Score> best_evaluation;
    bool has_changed_weights = false;
    NLOHMANN_DEFINE_TYPE_INTRUSIVE_WITH_DEFAULT(History, varying, worst, best, first_entropy,
                                                best_step, best_evaluation, has_changed_weights)
  };

  void check_rewards(const Step& step, const nlohmann::ordered_json& metrics);
  void check_zero_variance(const nlohmann::ordered_json& metrics);
  void check_completions(const nlohmann::ordered_json& metrics);
  void check_gradient(const Step& step);
  void check_entropy(const nlohmann::ordered_json& metrics);

  /// Counts the steps in a row for which a condition `holds`. Returns whether they are `patience`.
  bool lasts(const std::string& kind, bool holds, int64_t patience);
  /// The patience for a fault that leaves the weights as they were, of which even a short run
  /// warns.
  [[nodiscard]] int64_t patience_or_whole_run() const;
  void warn(const std::string& kind, const std::string& text);
  void widen_range(const std::vector<ScoredGroup>& scored_groups);
  /// Where a mean reward lies between the worst completion's (0) and the best one's (1).
  [[nodiscard]] double share_of_range(double reward) const;

  const Config& config_;
  std::vector<std::string> reward_names_;
  int64_t step_ = 0;
  std::map<std::string, int64_t> streaks_;  // by kind
  std::set<std::string> given_;             // the kinds of all warnings so far
  std::vector<Warning> new_;
  History history_;
};

}  // namespace cohort::run
