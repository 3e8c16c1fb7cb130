#include "run/train.h"

#include <format>
#include <iostream>

#include "run/coordinator.h"
#include "run/log.h"
#include "run/metrics.h"
#include "run/peers.h"
#include "run/progress.h"
#include "run/resume.h"
#include "run/roles.h"
#include "run/run_folder.h"
#include "run/start_up.h"
#include "run/update.h"

namespace cohort::run {
namespace {

double seconds_now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

class Run {
 public:
  Run(const Config& config, bool fresh)
      : config_(config),
        folder_(config, fresh),
        start_(folder_.checkpoint() ? folder_.checkpoint()->position : first_position(config)),
        coordinator_(config, start_, folder_.saving_folder()),
        progress_(config.steps),
        peers_(config.timeout_s, config.learner.ranks) {
    progress_.status("Loading the model, the data and the rewards");
    const auto& checkpoint = folder_.checkpoint();
    task_ = prepare(peers_, config, checkpoint);
    std::vector<std::string> news;
    if (checkpoint) news = compare_inputs(*checkpoint, task_.inputs);
    load_ranks(peers_, config, task_, checkpoint);

    if (const auto earlier = folder_.open())
      news.push_back("The earlier run is now " + earlier->string());
    open_log(folder_.log_file("coordinator"));
    for (const std::string& peer : peers_.names())
      peers_.send({peer, comm::OpenLog{folder_.log_file(peer)}});
    save_settings(peers_, task_, folder_.settings_folder());
    for (const std::string& line : news) progress_.say(line);
    announce();
  }

  void take_steps() {
    try {
      follow(coordinator_.start(seconds_now()));
    } catch (const Interrupted&) {
      save_last_step();
      throw;
    } catch (const std::overflow_error&) {
      save_last_step();
      throw;
    } catch (const PeerFailure& failure) {
      if (failure.peer == kTextWorker) save_last_step();  // the ranks are still sound
      throw;
    }
  }

  void finish() {
    peers_.stop();
    const auto model = folder_.save_model();
    std::cout << progress_.before_and_after() << "The model is in " << model.string() << '\n';
  }

 private:
  void announce() {
    if (config_.precision == policy::Precision::kBf16Pure) {
      progress_.say("Warning: bf16-pure rounds most updates away. Use bf16-mixed to train well.");
    }
    const std::string folder = folder_.path();
    if (start_.step == 0) {
      progress_.say(std::format("Training into {} (rows: {})", folder, task_.text.rows));
    } else if (start_.step < config_.steps) {
      progress_.say(std::format("Resuming {} after step {}", folder, start_.step));
    } else {
      progress_.say(std::format(
          "{} has finished its {} steps. Raise steps to extend it, or add --fresh to start again.",
          folder, start_.step));
    }
    progress_.status(std::format("step {}/{}", start_.step, config_.steps));
  }

  void follow(Coordinator::Actions actions) {
    while (true) {
      if (actions.finished) record(*actions.finished);
      if (actions.saved) folder_.commit(*actions.saved, task_.inputs);
      for (const comm::Envelope& envelope : actions.messages) peers_.send(envelope);
      if (coordinator_.done()) return;
      const comm::Envelope envelope = peers_.receive(coordinator_.awaited());
      actions = coordinator_.handle(envelope, seconds_now());
    }
  }

  void save_last_step() {
    progress_.status("Saving the last finished step");
    peers_.wind_down();
    follow(coordinator_.interrupt(seconds_now()));
    if (const int64_t step = coordinator_.saved_step(); step > 0) {
      progress_.say(
          std::format("Step {} is saved, and the same command resumes from there.", step));
    }
  }

  void record(const Step& step) {
    const auto metrics = metrics_of(step, task_.text, config_);
    const auto groups = config_.logged_groups.value_or(config_.rollout.prompts_per_step);
    folder_.append("samples.jsonl", samples_of(step, task_.text, groups));
    folder_.append("metrics.jsonl", std::span(&metrics, 1));
    if (step.learned.skipped()) {
      progress_.say(std::format("Step {} made no update, as its gradient is not finite.",
                                step.position.step));
    }
    if (step.position.cursor > step.position.groups && !std::exchange(told_of_drops_, true)) {
      progress_.say(
          "Some prompts are too long or unusable, and are left out. See logs/text-worker.log.");
    }
    progress_.show(step, metrics);
    warn_of_flat_rewards(step.position.step, metrics["frac_reward_zero_std"] == 1);
  }

  void warn_of_flat_rewards(int64_t step, bool is_flat) {
    constexpr int64_t kPatience = 10;
    flat_steps_ = is_flat ? flat_steps_ + 1 : 0;
    const bool whole_run = step == config_.steps && flat_steps_ == step;
    if (flat_steps_ == kPatience || (whole_run && flat_steps_ < kPatience)) {
      progress_.say(
          std::format("Warning: since step {} the rewards have not differed within any group, so "
                      "they teach nothing.",
                      step - flat_steps_ + 1));
    }
  }

  const Config& config_;
  RunFolder folder_;
  Position start_;
  Coordinator coordinator_;
  Progress progress_;
  Peers peers_;
  Task task_;
  bool told_of_drops_ = false;
  int64_t flat_steps_ = 0;
};

}  // namespace

void train(const Config& config, bool fresh) {
  Run run(config, fresh);
  try {
    run.take_steps();
    run.finish();
  } catch (const Interrupted&) {
    throw;
  } catch (const std::exception& error) {
    throw std::runtime_error(error.what());  // work has begun, so nothing is a refusal any more
  }
}

}  // namespace cohort::run
