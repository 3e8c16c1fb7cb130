#include <fmt/format.h>
#include <fmt/ranges.h>
#include <algorithm>
#include <cmath>
#include <iostream>
#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "base/errors.h"
#include "learner/objective.h"
#include "run/cli/commands.h"
#include "run/cli/memory_report.h"
#include "run/cli/start_up.h"
#include "run/cluster/devices.h"
#include "run/cluster/text_worker_client.h"
#include "run/report/examples.h"
#include "run/report/progress.h"
#include "run/report/terminal_text.h"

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

/// Two poor completions: an echo of the prompt, and one token.
std::vector<comm::TokenIds> made_up_completions(const comm::TokenIds& prompt) {
  return {{prompt.end() - std::min<int64_t>(std::ssize(prompt), 16), prompt.end()},
          {prompt.back()}};
}

/// Has a group's episodes played. The `given` completions are the model's first turns, and all
/// other turns are made up.
comm::Played play_made_up_turns(TextWorkerClient& text_worker, const comm::Play& play,
                                const std::vector<comm::TokenIds>& given) {
  text_worker.send(play);
  std::set<int32_t> begun;
  while (true) {
    const comm::Message message = text_worker.receive();
    const auto* request = std::get_if<comm::SampleTurn>(&message);
    if (request == nullptr) return std::get<comm::Played>(message);
    const bool is_given = begun.insert(request->sequence).second && !given.empty();
    const auto turns = is_given ? given : made_up_completions(request->prompt.ids);
    comm::Completion turn{turns[request->sequence % turns.size()]};
    const size_t length =
        std::min<size_t>(turn.ids.size(), request->options.max_tokens.value_or(1));
    turn.stopped = is_given && length == turn.ids.size();
    turn.ids.resize(length);
    turn.logprobs.resize(length);
    turn.versions.resize(length);
    turn.mask.resize(length, true);
    text_worker.send(comm::TurnSampled{play.group, request->sequence, turn});
  }
}

/// Shows each reward's scores for the first `count` completions.
void show_scores(const comm::Scored& scored, const std::vector<std::string>& names, size_t count) {
  for (size_t i = 0; i < names.size(); ++i) {
    std::vector<std::string> scores;
    for (size_t member = 0; member < count; ++member) {
      const auto& value = scored.rewards.at(member).at(i);
      scores.push_back(fmt::format("{} for \"{}\"", value ? fmt::format("{:.4g}", *value) : "None",
                                   excerpt(scored.completions.at(member), 200)));
    }
    std::cout << fmt::format("Reward {}: {}\n", printable(names[i]), fmt::join(scores, ", "));
  }
}

/// For the first `count` of three completions of different lengths.
comm::ComputeLoss made_up_tensors(const RunPlan& plan, const comm::Prompt& prompt, size_t count) {
  constexpr std::pair<int32_t, double> kCompletions[] = {{5, 1.0}, {2, -0.75}, {4, -0.5}};
  const learner::Objective objective(plan.learner);
  comm::ComputeLoss request{.step = 1};
  for (const auto& [length, advantage] : std::span(kCompletions).first(count)) {
    comm::LossRow& row = request.completions.emplace_back(comm::LossRow{0, prompt.row});
    for (int32_t token = 0; token < length; ++token) {
      row.positions.push_back(token);
      const auto add = [&](const char* name, double value) {
        request.values[name].push_back(value);
      };
      const double logprob = -0.5 * (token + 1);
      add("logprobs", logprob);
      add("old_logprobs", logprob - (0.05 * token));
      add("sampler_logprobs", logprob - (0.05 * token));
      add("advantages", advantage);
      add("correction_weights", 1);
      add("weights", 1);
      using enum learner::Column;
      if (objective.reads(kReferenceLogprobs)) add("ref_logprobs", logprob - 0.25);
      if (objective.reads(kTeacherLogprobs)) add("teacher_logprobs", logprob + 0.25);
      if (objective.reads(kEntropies)) add("entropies", 1 - logprob);
    }
  }
  return request;
}

/// Has a loss in Python computed on made-up tensors. Returns what to show.
std::string try_loss(TextWorkerClient& text_worker, const RunPlan& plan,
                     const comm::Prompt& prompt) {
  const auto compute = [&](size_t count) {
    return std::get<comm::LossComputed>(text_worker.ask(made_up_tensors(plan, prompt, count)));
  };
  const comm::LossComputed computed = compute(3);
  std::string text = "On made-up tensors, the loss gave one value for each ";
  text += computed.is_per_completion ? "completion" : "token";
  for (const auto& [name, sum, count] : computed.metrics)
    text += fmt::format(", {} {:.4g}", printable(name), sum / count);
  text += ".\n";

  const auto is_zero = [](const auto& each) {
    return std::ranges::count(each.second, 0.0) == std::ssize(each.second);
  };
  if (std::ranges::all_of(computed.gradients, is_zero))
    text += "Warning: its gradient was 0. Compute it from logprobs, without detaching them.\n";
  const auto is_close = [](double a, double b) { return std::abs(a - b) <= 1e-5 * std::abs(a); };
  const std::vector<double> of_fewer = compute(2).losses;
  if (!std::ranges::equal(of_fewer, std::span(computed.losses).first(of_fewer.size()), is_close)) {
    text +=
        "Warning: a completion's loss changed with the others in the call, which are only a "
        "micro-batch. Compare completions in an advantage function.\n";
  }
  return text;
}

void show_masked(std::string_view title, std::span<const comm::MaskedText> texts) {
  if (!texts.empty()) std::cout << title << ". The loss covers mask 1:\n";
  for (const auto& [text, tokens, mask] : texts)
    std::cout << fmt::format("  mask {:d}, {} tokens: {}\n", mask, tokens, printable(text));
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

void check(const Config& config, const std::vector<std::string>& completions) {
  constexpr size_t kMaxCompletions = 100;
  if (completions.size() > kMaxCompletions)
    throw BadInput(fmt::format("--completion may be given up to {} times.", kMaxCompletions));
  TextWorkerClient text_worker(config.timeout_s);
  RunPlan plan{config};
  const Task task =
      prepare(std::bind_front(&TextWorkerClient::ask, &text_worker), plan, {}, [](const Task&) {});
  plan.settle_code(task.prepared);
  auto [prompt, given] =
      std::get<comm::ExampleFetched>(text_worker.ask(comm::FetchExample{completions}));

  // The completions repeat to fill whole groups, whose size a reward may count on.
  const int64_t size = config.rollout.num_generations;
  const int64_t members = size * std::max<int64_t>(1, (std::ssize(given) + size - 1) / size);
  if (config.episodes.is_on()) {
    const comm::Played played = play_made_up_turns(text_worker, {0, prompt.row, members}, given);
    prompt.ids = comm::Group{prompt}.prompt_of(played.completions.at(0));
  }
  const auto tried = given.empty() ? made_up_completions(prompt.ids) : given;
  comm::Score request{.step = 1, .row = prompt.row, .prompt = prompt.ids};
  for (int64_t member = 0; member < members; ++member)
    request.completions.push_back(tried[member % tried.size()]);
  const auto scored = std::get<comm::Scored>(text_worker.ask(request));
  const std::string loss = task.request.loss ? try_loss(text_worker, plan, prompt) : "";
  if (!prompt.images.empty()) text_worker.ask(comm::EncodeImages{prompt});
  const ProcessMemory measured = measure_processes();
  const Hardware hardware = this_machine(plan, measured);
  text_worker.stop();

  const bool is_made = prompt.row < 0;  // by a curriculum
  std::cout << fmt::format(
                   "Data: {}, {} steps; {} rows to evaluate on\n",
                   is_made ? "a curriculum's rows" : fmt::format("{} rows", task.prepared.rows),
                   task.prepared.steps, task.prepared.eval_prompts.size())
            << fmt::format("Prompt of {}, in {} tokens:\n{}",
                           is_made ? "its first row" : fmt::format("row {} (from 0)", prompt.row),
                           prompt.ids.size(), indented(scored.prompt));
  if (const std::string columns = columns_text(scored); !columns.empty())
    std::cout << "The row has " << columns << '\n';
  show_masked("Made-up turns, for which no tool has run", task.prepared.example_turns);
  show_masked("The warm-up's first row", task.prepared.example_demonstration);
  if (!config.rollout.stop.empty())
    std::cout << "Stop strings, in JSON: " << nlohmann::json(config.rollout.stop).dump() << '\n';
  Progress progress;
  for (const std::string& warning : task.warnings) progress.say(warning);
  if (const auto* fault = find_total_failure(scored)) {
    if (!fault->traceback.empty()) std::cerr << indented(fault->traceback);
    throw BadInput(fmt::format(
        "{} It failed on {}. A run ends only if it fails on a whole step.", fault->summary,
        given.empty() ? "both of check's made-up completions" : "every --completion"));
  }
  progress.show(scored, task.prepared);
  if (given.empty()) {
    std::cout << "No model has run. The rewards got two made-up completions: the prompt's end, and "
                 "one token. Try a right answer with --completion TEXT.\n";
  }
  show_scores(scored, task.prepared.reward_names, tried.size());
  for (size_t i = 0; i < given.size(); ++i) {
    if (std::ssize(given[i]) <= config.rollout.max_completion_length) continue;
    progress.say(
        fmt::format("Warning: completion {} takes {} tokens, so rollout.max_completion_length "
                    "would cut it off.",
                    i + 1, given[i].size()));
  }
  std::cout << loss << report_memory(plan, workload_of(task), measured, hardware);
  warn_of_missing_gpus(config);
}

}  // namespace cohort::run
