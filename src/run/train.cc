#include "run/train.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <format>
#include <iostream>

#include "policy/model_config.h"
#include "run/coordinator.h"
#include "run/log.h"
#include "run/metrics.h"
#include "run/peers.h"
#include "run/progress.h"
#include "run/run_folder.h"

namespace cohort::run {
namespace {

double seconds_now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

/// Sets the longest prompt, so that no sequence leaves what the decoder computes exactly.
void limit_prompts(comm::Prepare& request, const Config& config, const policy::ModelConfig& model) {
  const int64_t completion = config.rollout.max_completion_length;
  const int64_t room = model.context_length() - completion;
  const std::string context =
      std::format("the model's {} of {} tokens",
                  model.sliding_window ? "sliding window" : "context", model.context_length());
  const std::optional<int64_t> asked = config.data.max_prompt_tokens;
  if (room < 1) {
    throw std::invalid_argument(
        std::format("rollout.max_completion_length is {}, which leaves no room for a prompt in {}.",
                    completion, context));
  }
  if (asked > room) {
    throw std::invalid_argument(std::format(
        "data.max_prompt_tokens and rollout.max_completion_length add up to {}, which is over {}.",
        asked.value_or(0) + completion, context));
  }
  request.data.max_prompt_tokens = asked.value_or(room);
  request.prompt_limit =
      asked ? "data.max_prompt_tokens" : "what rollout.max_completion_length leaves of " + context;
}

/// Checks the cheap things first, so that a mistake is refused before the weights are fetched.
comm::Prepared load(Peers& peers, const Config& config) {
  const auto find_model = [&](bool weights) {
    return peers.ask<comm::ModelFound>(kTextWorker, comm::FindModel{config.model_path, weights});
  };
  comm::Prepare request{.model_folder = find_model(false).folder,
                        .data = config.data,
                        .seed = config.seed,
                        .steps = config.steps};
  for (const RewardConfig& reward : config.rewards) request.rewards.push_back(reward.source);
  const policy::ModelConfig model = policy::read_model_config(request.model_folder);
  request.embedding_rows = model.vocab_size;
  limit_prompts(request, config, model);
  auto task = peers.ask<comm::Prepared>(kTextWorker, request);

  comm::TokenIds eos_ids = model.eos_ids;
  eos_ids.insert(eos_ids.end(), task.eos_ids.begin(), task.eos_ids.end());
  peers.ask<comm::Loaded>(
      kRank, comm::Load{to_yaml(config), find_model(true).folder, task.vocab_size, eos_ids});
  return task;
}

class Run {
 public:
  Run(const Config& config, bool fresh)
      : config_(config),
        folder_(config, fresh),
        progress_(config.steps),
        peers_(std::chrono::duration<double>(config.timeout_s)) {
    progress_.status("Loading the model, the data and the rewards");
    task_ = load(peers_, config);
    const auto earlier = folder_.create(config);
    open_log(folder_.log_file("coordinator"));
    for (const char* peer : {kTextWorker, kRank}) {
      peers_.send({peer, comm::OpenLog{folder_.log_file(peer)}});
    }
    if (earlier) progress_.say(std::format("The earlier run is now {}", earlier->string()));
    progress_.say(std::format("Training on {} rows, into {}", task_.rows, folder_.path().string()));
    progress_.status(std::format("step 0/{}", config.steps));
  }

  void take_steps() {
    Coordinator coordinator(config_);
    perform(coordinator.start(seconds_now()));
    while (!coordinator.done()) {
      const comm::Envelope envelope = peers_.receive(coordinator.awaited());
      perform(coordinator.handle(envelope, seconds_now()));
    }
  }

  void finish() {
    const auto model = folder_.save_model([&](const std::filesystem::path& folder) {
      for (const char* peer : {kRank, kTextWorker})
        peers_.ask<comm::Saved>(peer, comm::Save{folder});
    });
    peers_.stop();
    std::cout << progress_.before_and_after() << "The model is in " << model.string() << '\n';
  }

 private:
  void perform(const Coordinator::Actions& actions) {
    if (actions.finished) record(*actions.finished);
    for (const comm::Envelope& envelope : actions.messages) peers_.send(envelope);
  }

  void record(const Step& step) {
    const auto metrics = metrics_of(step, task_);
    const auto groups = config_.logged_groups.value_or(config_.rollout.prompts_per_step);
    folder_.append("samples.jsonl", samples_of(step, task_, groups));
    folder_.append("metrics.jsonl", std::span(&metrics, 1));
    if (step.trained.skipped) {
      progress_.say(std::format("Step {} made no update, as its gradient is not finite.",
                                step.position.step));
    }
    if (step.position.cursor > step.position.groups && !std::exchange(told_of_drops_, true)) {
      progress_.say(
          "Some prompts are too long or unusable, and are left out. See logs/text-worker.log.");
    }
    progress_.show(step, metrics);
  }

  const Config& config_;
  RunFolder folder_;
  Progress progress_;
  Peers peers_;
  comm::Prepared task_;
  bool told_of_drops_ = false;
};

}  // namespace

void train(const Config& config, bool fresh) {
  Run run(config, fresh);
  try {
    run.take_steps();
    run.finish();
  } catch (const std::invalid_argument& error) {
    throw std::runtime_error(error.what());  // work has begun, so this is no longer a refusal
  }
}

}  // namespace cohort::run
