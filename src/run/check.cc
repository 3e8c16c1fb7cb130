#include "run/check.h"

#include <algorithm>
#include <iostream>

#include "run/progress.h"
#include "run/roles.h"
#include "run/start_up.h"

namespace cohort::run {
namespace {

/// In bytes.
struct Sizes {
  double trained = 0;  // weights, as the decoder reads them
  double frozen = 0;
  double state = 0;  // masters, gradients and Adam's moments
  double largest_unit = 0;
  double parameters = 0;  // a count
};

Sizes sizes_of(const policy::ModelConfig& model, policy::Precision precision) {
  Sizes sizes;
  for (const policy::UnitLayout& unit : policy::unit_layouts(model)) {
    double bytes = 0;
    for (const policy::BufferLayout& buffer : unit) {
      const auto size_in = [&](at::ScalarType dtype) {
        return static_cast<double>(buffer.size * at::elementSize(dtype));
      };
      (buffer.trains ? sizes.trained : sizes.frozen) += size_in(buffer.dtype(precision));
      if (buffer.trains) sizes.state += 4 * size_in(policy::master_dtype(precision));
      sizes.parameters += static_cast<double>(buffer.size);
      bytes += size_in(buffer.dtype(precision));
    }
    sizes.largest_unit = std::max(sizes.largest_unit, bytes);
  }
  return sizes;
}

void print_memory(const Config& config, const policy::ModelConfig& model, int64_t prompt_tokens) {
  const Sizes sizes = sizes_of(model, config.precision);
  const auto& rollout = config.rollout;
  const auto width = static_cast<int64_t>(at::elementSize(policy::compute_dtype(config.precision)));
  const int64_t shards = config.learner.shards();
  const int64_t group_tokens =
      prompt_tokens + (rollout.num_generations * rollout.max_completion_length);

  const int64_t keys = 2 * model.kv_heads * model.head_dim;
  const int64_t samplers = rollout.workers > 0 ? rollout.workers : config.learner.ranks;
  const int64_t groups = (rollout.prompts_per_step + samplers - 1) / samplers;
  const double cache =
      static_cast<double>(groups * group_tokens) * static_cast<double>(model.layers * keys * width);

  const int64_t tokens = std::max(
      prompt_tokens + rollout.max_completion_length,
      std::min(config.learner.micro_batch_tokens, rollout.prompts_per_step * group_tokens));
  const int64_t kept =
      (8 * model.hidden_size) +
      (width * ((4 * model.hidden_size) + (2 * keys) + (3 * model.intermediate_size)));
  const double activations = static_cast<double>(tokens) *
                             static_cast<double>(config.learner.activation_checkpointing
                                                     ? kept + (4 * model.hidden_size * model.layers)
                                                     : kept * model.layers);

  const double copies =
      1 + (config.learner.grpo.beta != 0 ? 1 : 0) + (config.takes_workers() ? 1 : 0);
  const double learner =
      ((sizes.state + (copies * sizes.trained) + sizes.frozen) / static_cast<double>(shards)) +
      (shards > 1 ? 4 * sizes.largest_unit : 0);
  const double sampler = sizes.trained + sizes.frozen +
                         static_cast<double>(model.vocab_size * model.hidden_size * width);
  const auto gib = [](double bytes) { return std::format("{:.1f}", bytes / 0x1p30); };
  constexpr double kProgram = 0.4 * 0x1p30;  // LibTorch, and the head's chunks
  const double own_sampler = rollout.workers == 0 ? sampler : 0;
  const double work = rollout.workers == 0 ? std::max(activations, cache) : activations;
  std::cout << std::format("Model: {:.0f} million parameters, {} layers\n", sizes.parameters / 1e6,
                           model.layers)
            << std::format(
                   "Memory of each rank ({}): about {} GiB, with {} of weights and optimizer state "
                   "and {} of activations or KV cache\n",
                   config.learner.ranks, gib(kProgram + learner + own_sampler + work),
                   gib(learner + own_sampler), gib(work));
  if (rollout.workers > 0) {
    std::cout << std::format(
        "Memory of each worker ({}): about {} GiB, with up to {} of KV cache\n", rollout.workers,
        gib(kProgram + sampler + sizes.trained + cache), gib(cache));
  }
}

}  // namespace

void check(const Config& config) {
  const Config text_worker_alone{.timeout_s = config.timeout_s, .learner = {.ranks = 0}};
  Peers peers(text_worker_alone, Launch(), /*key=*/{});
  peers.start();
  const Task task = prepare(peers, config, {});
  const comm::Prompt prompt =
      peers.ask<comm::Drawn>(kTextWorker, comm::Draw{.count = 1}).prompts.at(0);

  // No model runs, so the rewards get two poor completions: an echo of the prompt, and one token.
  const auto echo = std::span(prompt.ids).last(std::min<size_t>(prompt.ids.size(), 16));
  const comm::Score request{1, 0, prompt.row, {{echo.begin(), echo.end()}, {echo.back()}}};
  const auto scored = peers.ask<comm::Scored>(kTextWorker, request);
  peers.stop();

  std::cout << std::format("Data: {} rows, {} steps; {} rows to evaluate on\n", task.text.rows,
                           task.text.steps, task.text.eval_prompts.size())
            << std::format("Prompt of row {}, in {} tokens:\n{}", prompt.row, prompt.ids.size(),
                           indented(scored.prompt));
  Progress progress(0);
  progress.tell_of_eval_rows(task.text);
  progress.show(scored, task.text);
  if (!scored.faults.empty()) throw std::invalid_argument(scored.faults.front().summary);
  for (size_t i = 0; i < task.text.reward_names.size(); ++i) {
    const auto score = [&](size_t member) {
      const auto& value = scored.rewards.at(member).at(i);
      return std::format("{} for \"{}\"", value ? std::format("{}", *value) : "None",
                         printable(scored.completions.at(member)));
    };
    std::cout << std::format("Reward {}: {}, {}\n", printable(task.text.reward_names[i]), score(0),
                             score(1));
  }
  print_memory(config, task.model, std::ssize(prompt.ids));
}

}  // namespace cohort::run
