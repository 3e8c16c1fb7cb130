#include "run/check.h"

#include <fmt/format.h>
#include <algorithm>
#include <iostream>

#include "run/estimate.h"
#include "run/peer_names.h"
#include "run/progress.h"
#include "run/start_up.h"

namespace cohort::run {

void check(const Config& config) {
  const Config alone = text_worker_alone(config);
  Peers peers(alone, Launch(), /*key=*/{});
  peers.start();
  const Task task = prepare(peers, config, {});
  const comm::Prompt prompt =
      peers.ask<comm::Drawn>(kTextWorker, comm::Draw{.count = 1}).prompts.at(0);

  // No model runs, so the rewards get two poor completions: an echo of the prompt, and one token.
  const auto echo = std::span(prompt.ids).last(std::min<size_t>(prompt.ids.size(), 16));
  const comm::Score request{1, 0, prompt.row, {{echo.begin(), echo.end()}, {echo.back()}}};
  const auto scored = peers.ask<comm::Scored>(kTextWorker, request);
  peers.stop();

  std::cout << fmt::format("Data: {} rows, {} steps; {} rows to evaluate on\n", task.text.rows,
                           task.text.steps, task.text.eval_prompts.size())
            << fmt::format("Prompt of row {} (from 0), in {} tokens:\n{}", prompt.row,
                           prompt.ids.size(), indented(scored.prompt));
  Progress(0).tell_of_eval_rows(task.text);
  if (!scored.faults.empty()) {
    const comm::RewardFault& fault = scored.faults.front();
    if (!fault.traceback.empty()) std::cerr << indented(fault.traceback);
    throw std::invalid_argument(fault.summary);
  }
  std::cout << "No model has run. The rewards got two made-up completions: the prompt's end, and "
               "one token.\n";
  for (size_t i = 0; i < task.text.reward_names.size(); ++i) {
    const auto score = [&](size_t member) {
      const auto& value = scored.rewards.at(member).at(i);
      return fmt::format("{} for \"{}\"", value ? fmt::format("{:.4g}", *value) : "None",
                         printable(scored.completions.at(member)));
    };
    std::cout << fmt::format("Reward {}: {}, {}\n", printable(task.text.reward_names[i]), score(0),
                             score(1));
  }
  std::cout << estimate_memory(config, task.model, std::ssize(prompt.ids));
}

}  // namespace cohort::run
