#include <fmt/format.h>
#include <iostream>

#include "base/errors.h"
#include "run/cli/commands.h"
#include "run/cli/start_up.h"
#include "run/coordinator/coordinator.h"
#include "run/coordinator/scores.h"
#include "run/report/metrics.h"
#include "run/report/progress.h"
#include "run/report/samples.h"

namespace cohort::run {
namespace {

void refuse_unless_new(const std::filesystem::path& file) {
  if (std::filesystem::exists(file))
    throw BadInput(fmt::format("--samples is {}, which exists. Name a new file.", file.string()));
  if (!std::filesystem::is_directory(std::filesystem::absolute(file).parent_path()))
    throw BadInput(fmt::format("--samples is {}, whose folder does not exist.", file.string()));
}

}  // namespace

void evaluate(const RunPlan& plan, const std::filesystem::path& samples) {
  if (!plan.has_eval_rows()) throw BadInput("data.eval is not set, so there is nothing to score.");
  if (!samples.empty()) refuse_unless_new(samples);
  Progress progress;
  progress.status("Loading the model, the data and the rewards");
  Peers peers(plan, Launch(), /*key=*/{});
  peers.start();
  const Task task = prepare(peers, plan, {});
  start_ranks(peers, plan, task);
  for (const std::string& warning : task.warnings) progress.say(warning);

  Coordinator coordinator(
      plan, {.vocab_size = task.prepared.vocab_size, .eval_prompts = task.prepared.eval_prompts});
  for (auto actions = coordinator.start(0);;) {
    for (const auto& [step, group, scored_group] : actions.evaluated_rows) {
      if (!samples.empty())
        append_text(samples, samples_of(step, group, scored_group, task.prepared));
    }
    if (const auto& evaluation = actions.evaluated) {
      throw_if_all_failed(evaluation->scored_groups);
      peers.stop();
      progress.status("");
      MetricsHistory history;
      std::cout << metrics_of(*evaluation, task.prepared, plan, history).dump() << '\n';
      return;
    }
    for (comm::Envelope& envelope : actions.messages) peers.send(std::move(envelope));
    const comm::Envelope envelope = peers.receive([&] { return coordinator.awaited(); });
    if (const auto* scored = std::get_if<comm::Scored>(&envelope.message))
      progress.show(*scored, task.prepared);
    actions = coordinator.handle(envelope, 0);
  }
}

}  // namespace cohort::run
