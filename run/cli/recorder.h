#pragma once

#include <optional>

#include "run/coordinator/coordinator.h"
#include "run/report/diagnosis.h"
#include "run/report/examples.h"
#include "run/report/metrics.h"
#include "run/report/progress.h"
#include "run/store/run_folder.h"

namespace cohort::run {

/// Writes a run's steps and evaluations to its files, shows them, and follows `checkpoint.best`.
class Recorder {
 public:
  Recorder(const RunPlan& plan, const comm::Prepared& prepared, RunFolder& folder,
           Progress& progress);

  /// Throws if the metrics lack the one that `checkpoint.best` names, or it keeps having no value.
  void record(const Coordinator::Actions& actions);

  /// The metrics that record() would write of a Step or an Evaluation.
  [[nodiscard]] nlohmann::ordered_json preview(const auto& result) const {
    MetricsHistory history = history_;
    return metrics_of(result, prepared_, plan_, history);
  }

  /// A Coordinator::IsBest.
  [[nodiscard]] bool is_best(const Step& step, const std::optional<Evaluation>& evaluation) const;

  /// Removes the rows of an evaluation that will not be finished.
  void drop_unfinished_evaluation() const;

  /// What to print as the run ends: completions from before and after, and the best step.
  [[nodiscard]] std::string closing_lines() const;

 private:
  /// The step's Best, if it beats the earlier steps.
  [[nodiscard]] std::optional<Best> new_best(const nlohmann::ordered_json& metrics) const;
  void record_warmup(const Step& step);
  void refuse_missing_best(const nlohmann::ordered_json& metrics, bool is_evaluated);
  void warn(int64_t step, const std::vector<Warning>& warnings);

  const RunPlan& plan_;
  const comm::Prepared& prepared_;
  RunFolder& folder_;
  Progress& progress_;
  Examples examples_;
  Diagnosis diagnosis_;
  MetricsHistory history_;
  size_t warnings_ = 0;
  int lines_without_best_ = 0;                    // that should have had a value of its metric
  std::optional<int64_t> unfinished_evaluation_;  // its step, once some of its rows are written
};

}  // namespace cohort::run
