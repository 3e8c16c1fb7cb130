#include "run/cli/check.h"

#include <fmt/format.h>
#include <algorithm>
#include <iostream>
#include <map>
#include <nlohmann/json.hpp>

#include "base/errors.h"
#include "run/cli/memory_report.h"
#include "run/cli/start_up.h"
#include "run/cluster/devices.h"
#include "run/cluster/text_worker_client.h"
#include "run/report/progress.h"

namespace cohort::run {

namespace {

/// The first fault of a reward function that failed on every completion, or null. Training
/// continues after any other fault.
const comm::RewardFault* find_total_failure(const comm::Scored& scored) {
  std::map<size_t, size_t> failures;  // by function
  for (const comm::RewardFault& fault : scored.faults)
    failures[fault.reward] += fault.end - fault.first;
  const auto found = std::ranges::find_if(scored.faults, [&](const comm::RewardFault& fault) {
    return failures[fault.reward] == scored.completions.size();
  });
  return found == scored.faults.end() ? nullptr : &*found;
}

/// No model runs, so the rewards get two poor completions: an echo of the prompt, and one token.
/// They repeat to fill a group, whose size a reward may count on.
comm::TokenIds made_up_completion(std::span<const int32_t> prompt, int64_t member) {
  const auto echo = prompt.last(member % 2 == 0 ? std::min<size_t>(prompt.size(), 16) : 1);
  return {echo.begin(), echo.end()};
}

/// Has a group's episodes played, with a made-up completion as each of the model's turns.
comm::Played play_made_up_turns(TextWorkerClient& text_worker, const comm::Play& play) {
  text_worker.send(play);
  while (true) {
    const comm::Message message = text_worker.receive();
    const auto* request = std::get_if<comm::SampleTurn>(&message);
    if (request == nullptr) return std::get<comm::Played>(message);
    comm::Completion turn{made_up_completion(request->prompt.ids, request->sequence)};
    const size_t length =
        std::min<size_t>(turn.ids.size(), request->options.max_tokens.value_or(1));
    turn.ids.resize(length);
    turn.logprobs.resize(length);
    turn.versions.resize(length);
    turn.mask.resize(length, true);
    text_worker.send(comm::TurnSampled{play.group, request->sequence, turn});
  }
}

void show_example_turns(std::span<const comm::MaskedText> turns) {
  if (!turns.empty())
    std::cout << "Made-up turns, for which no tool has run. The loss covers mask 1:\n";
  for (const auto& [text, tokens, mask] : turns)
    std::cout << fmt::format("  mask {:d}, {} tokens: {}\n", mask, tokens, printable(text));
}

PromptLengths lengths_of(const comm::Prepared& prepared) {
  PromptLengths lengths{prepared.prompt_lengths};
  for (const comm::Prompt& prompt : prepared.eval_prompts)
    lengths.eval.push_back(std::ssize(prompt.ids));
  return lengths;
}

/// This is only a warning, since the config may be meant for other machines.
void warn_of_missing_gpus(const Config& config) {
  try {
    if (uses_gpus(config.device))
      choose_gpu(config, {.ranks = config.learner.ranks, .workers = config.rollout.workers});
  } catch (const BadInput& refusal) {
    std::cout << "Warning: on this machine alone, train would refuse: " << refusal.what() << '\n';
  }
}

}  // namespace

void check(const Config& config) {
  TextWorkerClient text_worker(config.timeout_s);
  const Task task = prepare(std::bind_front(&TextWorkerClient::ask, &text_worker), config, {});
  comm::Prompt prompt =
      std::get<comm::PromptsFetched>(text_worker.ask(comm::FetchPrompts{.count = 1})).prompts.at(0);

  const int64_t members = config.rollout.num_generations;
  if (config.episodes.is_on()) {
    const comm::Played played = play_made_up_turns(text_worker, {0, prompt.row, members});
    prompt.ids = comm::Group{prompt}.prompt_of(played.completions.at(0));
  }
  comm::Score request{.step = 1, .row = prompt.row, .prompt = prompt.ids};
  for (int64_t member = 0; member < members; ++member)
    request.completions.push_back(made_up_completion(prompt.ids, member));
  const auto scored = std::get<comm::Scored>(text_worker.ask(request));
  const ProcessMemory measured = measure_processes();
  const Hardware hardware = this_machine(config, measured);
  text_worker.stop();

  std::cout << fmt::format("Data: {} rows, {} steps; {} rows to evaluate on\n", task.prepared.rows,
                           task.prepared.steps, task.prepared.eval_prompts.size())
            << fmt::format("Prompt of row {} (from 0), in {} tokens:\n{}", prompt.row,
                           prompt.ids.size(), indented(scored.prompt));
  show_example_turns(task.prepared.example_turns);
  if (!config.rollout.stop.empty())
    std::cout << "Stop strings, in JSON: " << nlohmann::json(config.rollout.stop).dump() << '\n';
  Progress progress(0);
  for (const std::string& warning : task.warnings) progress.say(warning);
  if (const auto* fault = find_total_failure(scored)) {
    if (!fault->traceback.empty()) std::cerr << indented(fault->traceback);
    throw BadInput(fault->summary +
                   " It failed on both of check's made-up completions. A run ends "
                   "only if it fails on a whole step.");
  }
  progress.show(scored, task.prepared);
  std::cout << "No model has run. The rewards got two made-up completions: the prompt's end, and "
               "one token.\n";
  for (size_t i = 0; i < task.prepared.reward_names.size(); ++i) {
    const auto score = [&](size_t member) {
      const auto& value = scored.rewards.at(member).at(i);
      return fmt::format("{} for \"{}\"", value ? fmt::format("{:.4g}", *value) : "None",
                         printable(scored.completions.at(member)));
    };
    std::cout << fmt::format("Reward {}: {}, {}\n", printable(task.prepared.reward_names[i]),
                             score(0), score(1));
  }
  if (task.teacher) {
    const policy::ModelConfig teacher = policy::read_model_config(task.teacher->folder);
    std::cout << fmt::format("The teacher takes {:.1f} GiB of each rank, beside what follows.\n",
                             teacher_bytes(config, teacher) / (1 << 30));
  }
  std::cout << report_memory(config, task.model, lengths_of(task.prepared), measured, hardware);
  warn_of_missing_gpus(config);
}

}  // namespace cohort::run
