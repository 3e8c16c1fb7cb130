#pragma once

#include <nlohmann/json.hpp>
#include <set>

#include "comm/protocol/text.h"
#include "run/config/plan.h"
#include "run/config/step.h"
#include "run/report/score_floors.h"

/// The fields of metrics.jsonl, which docs/metrics.md describes.
namespace cohort::run {

inline nlohmann::ordered_json or_null(const std::optional<double>& value) {
  return value ? nlohmann::ordered_json(*value) : nlohmann::ordered_json();
}

/// What a line needs of the earlier ones. Making a line adds to it.
struct MetricsHistory {
  ScoreFloors floors;
  std::set<std::string> sources;  // that have metrics of their own
};

/// A step's metrics.
nlohmann::ordered_json metrics_of(const Step& step, const comm::Prepared& prepared,
                                  const RunPlan& plan, MetricsHistory& history);

/// Those of a step of the warm-up. Each name but the step's two numbers begins with `warmup/`.
nlohmann::ordered_json warmup_metrics_of(const Step& step, const Config& config);

/// An evaluation's metrics. Each name begins with `eval/`.
nlohmann::ordered_json metrics_of(const Evaluation& evaluation, const comm::Prepared& prepared,
                                  const Config& config, MetricsHistory& history);

/// A metric's value, unless it is missing, null or not finite.
std::optional<double> number_in(const nlohmann::ordered_json& metrics, const std::string& name);

}  // namespace cohort::run
