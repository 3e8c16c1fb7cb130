#include "run/cli/recorder.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "run/report/samples.h"
#include "run/report/terminal_text.h"
#include "run/store/best_model.h"

namespace cohort::run {

using Json = nlohmann::ordered_json;

Recorder::Recorder(const RunPlan& plan, const comm::Prepared& prepared, RunFolder& folder,
                   Progress& progress)
    : plan_(plan),
      prepared_(prepared),
      folder_(folder),
      progress_(progress),
      examples_(plan.steps, prepared.reward_names),
      diagnosis_(plan, prepared.reward_names, folder.history()),
      history_{folder.history().value("score_floors", ScoreFloors()),
               folder.history().value("sources", std::set<std::string>())} {}

void Recorder::record(const Coordinator::Actions& actions) {
  for (const EvaluatedRow& row : actions.evaluated_rows) {
    unfinished_evaluation_ = row.step;
    folder_.append("eval_samples.jsonl",
                   samples_of(row.step, row.group, row.scored_group, prepared_));
    examples_.add(row);
  }
  const auto& step = actions.finished;
  const auto& evaluation = actions.evaluated;
  if (!step && !evaluation) return;
  if (step && step->is_warmup()) {
    record_warmup(*step);
    return;
  }
  unfinished_evaluation_.reset();
  Json metrics = step ? metrics_of(*step, prepared_, plan_, history_) : Json{{"step", 0}};
  const int64_t groups = plan_.log.samples.value_or(plan_.rollout.prompts_per_step);
  for (int64_t i = 0; step && i < std::min(groups, std::ssize(step->groups)); ++i) {
    folder_.append("samples.jsonl", samples_of(step->position.step, step->groups[i],
                                               step->scored_groups[i], prepared_));
  }
  if (evaluation) metrics.update(metrics_of(*evaluation, prepared_, plan_, history_));
  folder_.append("metrics.jsonl", metrics.dump() + '\n');
  if (step) {
    if (const auto best = new_best(metrics)) folder_.set_best(*best);
    progress_.show(*step, metrics);
    for (const std::string& line : examples_.add(*step)) {
      if (plan_.caller.shows_completions) progress_.say(line);
    }
    warn(step->position.step, diagnosis_.add(*step, metrics));
  }
  if (evaluation) {
    progress_.show(*evaluation, metrics);
    warn(evaluation->step, diagnosis_.add(*evaluation, metrics));
  }
  folder_.update_history(diagnosis_.history());
  folder_.update_history({{"score_floors", history_.floors}, {"sources", history_.sources}});
  refuse_missing_best(metrics, evaluation.has_value());
}

void Recorder::record_warmup(const Step& step) {
  const Json metrics = warmup_metrics_of(step, plan_);
  const int64_t count = std::ssize(step.demonstrations);
  for (int64_t i = 0; i < std::min(count, plan_.log.samples.value_or(count)); ++i)
    folder_.append("samples.jsonl", sample_of(step.demonstrations[i], i, metrics));
  folder_.append("metrics.jsonl", metrics.dump() + '\n');
  progress_.show_warmup(step, metrics, plan_.warmup.steps);
}

void Recorder::warn(int64_t step, const std::vector<Warning>& warnings) {
  for (const auto& [kind, text] : warnings) {
    folder_.note_warning(step, kind, text);
    progress_.say(fmt::format("Warning: at step {}, {}", step, text));
    ++warnings_;
  }
}

bool Recorder::is_best(const Step& step, const std::optional<Evaluation>& evaluation) const {
  if (!plan_.checkpoint.best) return false;
  MetricsHistory history = history_;
  Json metrics = metrics_of(step, prepared_, plan_, history);
  if (evaluation) metrics.update(metrics_of(*evaluation, prepared_, plan_, history));
  return new_best(metrics).has_value();
}

std::optional<Best> Recorder::new_best(const Json& metrics) const {
  const auto& metric = plan_.checkpoint.best;
  if (!metric) return {};
  const auto value = number_in(metrics, *metric);
  if (!value || !beats(folder_.best(), *metric, *value)) return {};
  return Best{*metric, metrics["step"], *value};
}

void Recorder::refuse_missing_best(const Json& metrics, bool is_evaluated) {
  constexpr int kMaxLinesWithoutValue = 3;
  const auto& metric = plan_.checkpoint.best;
  const auto& best = folder_.best();
  if (!metric || number_in(metrics, *metric) || (best && best->metric == *metric)) return;
  const bool is_of_evaluation = metric->starts_with("eval/");
  if (is_of_evaluation ? !is_evaluated : metrics["step"] == 0) return;
  const bool is_null = metrics.contains(*metric);
  const bool is_last = metrics["step"] == plan_.steps;
  if (is_null && ++lines_without_best_ < kMaxLinesWithoutValue && !is_last) return;
  std::vector<std::string> names;
  for (const auto& [name, value] : metrics.items()) {
    if (value.is_number() && name.starts_with("eval/") == is_of_evaluation) names.push_back(name);
  }
  throw std::runtime_error(fmt::format(
      "checkpoint.best is {}, but the run has {}. Name one of these: {:.2000}.", *metric,
      is_null ? "no value for it" : "no such metric", fmt::format("{}", fmt::join(names, ", "))));
}

void Recorder::drop_unfinished_evaluation() const {
  if (unfinished_evaluation_) folder_.cut_after("eval_samples.jsonl", *unfinished_evaluation_ - 1);
}

std::string Recorder::closing_lines() const {
  std::string lines = examples_.before_and_after();
  if (warnings_ > 0) {
    lines += fmt::format("The run got {} warning{}, which the report repeats.\n", warnings_,
                         warnings_ > 1 ? "s" : "");
  }
  if (const auto best = read_best(folder_.path() / "best")) {
    lines += fmt::format("The best model, of step {} with {} {:.4g}, is in {}\n", best->step,
                         printable(best->metric), best->value, (folder_.path() / "best").string());
  }
  return lines;
}

}  // namespace cohort::run
