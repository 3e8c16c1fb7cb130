#include "run/evaluate.h"

#include <iostream>

#include "run/coordinator.h"
#include "run/metrics.h"
#include "run/progress.h"
#include "run/scores.h"
#include "run/start_up.h"

namespace cohort::run {

void evaluate(Config config) {
  if (config.data.eval.empty())
    throw std::invalid_argument("data.eval is not set, so there is nothing to score.");
  // It is the evaluation before the first step of a run on one rank, which then takes no step.
  config.epochs.reset();
  config.listen.reset();
  config.lora = {};
  config.learner = {.rounding = config.learner.rounding, .is_frozen = true};
  config.rollout.workers = config.rollout.max_staleness = 0;
  Progress progress(0);
  progress.status("Loading the model, the data and the rewards");
  Peers peers(config, Launch(), /*key=*/{});
  peers.start();
  const Task task = prepare(peers, config, {});
  load_ranks(peers, config, task, {});
  progress.tell_of_eval_rows(task.text);

  config.steps = 0;
  Coordinator coordinator(
      config, {.vocab_size = task.text.vocab_size, .eval_prompts = task.text.eval_prompts});
  for (auto actions = coordinator.start(0);;) {
    if (const auto& evaluation = actions.evaluated) {
      refuse_total_failure(evaluation->texts, config.rewards);
      peers.stop();
      progress.status("");
      std::cout << metrics_of(*evaluation, task.text, config).dump() << '\n';
      return;
    }
    for (comm::Envelope& envelope : actions.messages) peers.send(std::move(envelope));
    const comm::Envelope envelope = peers.receive([&] { return coordinator.awaited(); });
    if (const auto* scored = std::get_if<comm::Scored>(&envelope.message))
      progress.show(*scored, task.text);
    actions = coordinator.handle(envelope, 0);
  }
}

}  // namespace cohort::run
