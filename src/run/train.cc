#include "run/train.h"

#include <spdlog/spdlog.h>

#include <fmt/format.h>
#include <iostream>

#include "run/coordinator.h"
#include "run/export.h"
#include "run/follower.h"
#include "run/log.h"
#include "run/loggers.h"
#include "run/metrics.h"
#include "run/peer_names.h"
#include "run/peers.h"
#include "run/progress.h"
#include "run/report.h"
#include "run/resume.h"
#include "run/run_folder.h"
#include "run/samples.h"
#include "run/scores.h"
#include "run/start_up.h"
#include "run/update.h"

namespace cohort::run {
namespace {

double seconds_now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

/// A resume keeps the key, so that copies on other machines stay good.
std::optional<comm::Key> key_of(const Config& config, const Launch& launch, bool fresh) {
  if (!config.takes_workers() && launch.machines == 1) return {};
  try {
    if (!fresh) return comm::Key::read(std::filesystem::path(config.output.value_or("")) / "key");
  } catch (const std::invalid_argument& error) {
    spdlog::info(error.what());  // there is none yet, or others may have read it
  }
  return comm::Key::generate();
}

Coordinator::Start start_of(const Config& config, const RunFolder& folder, const Task& task) {
  Coordinator::Start start{first_position(config),
                           {},
                           task.text.vocab_size,
                           [&folder](int64_t step) { return folder.saving_folder(step); },
                           task.text.eval_prompts};
  if (const auto& checkpoint = folder.checkpoint()) {
    start.position = checkpoint->position;
    start.ahead = checkpoint->ahead;
  }
  return start;
}

class Run {
 public:
  Run(const Config& config, const Launch& launch, Task task, RunFolder& folder, Peers& peers)
      : config_(config),
        folder_(folder),
        peers_(peers),
        progress_(config.steps),
        task_(std::move(task)),
        coordinator_(config, start_of(config, folder, task_)) {
    progress_.status("Loading the weights");
    const auto& checkpoint = folder_.checkpoint();
    std::vector<std::string> news = task_.warnings;
    if (checkpoint)
      std::ranges::copy(compare_inputs(*checkpoint, task_.inputs), std::back_inserter(news));
    load_ranks(peers_, config, task_, checkpoint);

    if (const auto earlier = folder_.open(collect_settings(peers_, task_)))
      news.push_back("The earlier run is now " + earlier->string());
    if (!launch.id.empty()) folder_.note_job(launch.job());
    if (launch.machines > 1) {
      news.push_back(fmt::format("Machines: {}, workers: {}, replicas × shards: {} × {}",
                                 launch.machines, config.rollout.workers,
                                 config.learner.ranks / config.learner.shards(),
                                 config.learner.shards()));
    }
    open_log(folder_.log_file("coordinator"));
    open_log_of(kTextWorker);
    for (int64_t rank = 0; rank < config.learner.ranks; ++rank) open_log_of(rank_name(rank));
    for (const std::string& line : news) progress_.say(line);
    const int64_t step = checkpoint ? checkpoint->position.step : 0;
    announce(step);
    progress_.tell_of_eval_rows(task_.text);
    if (step < config.steps) loggers_.emplace(config.log, folder_.link(), step == 0 ? 0 : step + 1);
    peers_.admit_workers();
  }

  void take_steps() {
    try {
      follow(coordinator_.start(seconds_now()));
    } catch (const PeerFailure& failure) {
      if (failure.unsound_version)
        throw std::runtime_error(failure.what() + advise_on_unsound(*failure.unsound_version));
      if (failure.ranks_can_save) save_last_step();
      throw;
    } catch (const std::overflow_error&) {
      save_last_step(/*can_resume=*/false);
      throw;
    } catch (const std::exception&) {
      save_last_step();
      throw;
    }
  }

  void finish() {
    peers_.stop();
    const auto model = folder_.save_model();
    std::cout << progress_.before_and_after();
    if (write_report(folder_.path()))
      std::cout << "The curves are in " << (folder_.path() / "report.html").string() << '\n';
    std::cout << "The model is in " << model.string() << '\n';
    if (const auto& checkpoint = folder_.checkpoint()) warn_of_casting(*checkpoint, {});
  }

 private:
  void open_log_of(const std::string& peer) {
    peers_.send({peer, comm::OpenLog{folder_.log_file(peer)}});
  }

  void announce(int64_t step) {
    if (config_.precision == policy::Precision::kBf16Pure) {
      progress_.say("Warning: bf16-pure rounds most updates away. Use bf16-mixed to train well.");
    }
    const std::string folder = folder_.path();
    if (step == 0) {
      progress_.say(fmt::format("Training into {} (rows: {}, on {})", folder, task_.text.rows,
                                peers_.on_gpus() ? "GPUs" : "the CPU"));
    } else if (step < config_.steps) {
      progress_.say(fmt::format("Resuming {} after step {}", folder, step));
    } else {
      progress_.say(fmt::format(
          "{} has finished its {} steps. Raise steps to extend it, or add --fresh to start again.",
          folder, step));
    }
    if (const auto& door = peers_.door(); door && config_.takes_workers() && step < config_.steps) {
      folder_.advertise(*door);
      progress_.say(fmt::format("To add a worker: cohort rollout --join {} --key {}/key",
                                door->place.text(), folder));
    }
    progress_.status(fmt::format("step {}/{}", step, config_.steps));
  }

  void follow(Coordinator::Actions actions) {
    while (true) {
      for (comm::Envelope& envelope : actions.messages) peers_.send(std::move(envelope));
      record(actions);
      keep_checkpoints(actions);
      if (coordinator_.done()) return;
      const comm::Envelope envelope = peers_.receive([&] { return coordinator_.awaited(); });
      notice(envelope);
      actions = coordinator_.handle(envelope, seconds_now());
      if (actions.dismisses_sender) {
        peers_.dismiss(envelope.peer, fmt::format("sent a {} message that does not fit the run",
                                                  comm::name_of(envelope.message)));
      }
    }
  }

  /// Equips a worker that comes, and tells of one that goes.
  void notice(const comm::Envelope& envelope) {
    const auto& [peer, message] = envelope;
    if (std::holds_alternative<comm::Hello>(message)) {
      peers_.send({peer, enlistment(config_, task_, peers_.site_of(peer))});
      is_joiner(peer) ? progress_.say(peer + " has joined.") : open_log_of(peer);
    } else if (const auto* scored = std::get_if<comm::Scored>(&message)) {
      progress_.show(*scored, task_.text);
    } else if (const auto* lost = std::get_if<comm::Lost>(&message)) {
      progress_.say(lost->how);
    } else if (const auto* synced = std::get_if<comm::Synced>(&message);
               synced != nullptr && synced->broadcast_error &&
               std::exchange(failed_version_, synced->version) != synced->version) {
      progress_.say(fmt::format("The broadcast of version {} broke off, so it comes by the stream.",
                                synced->version));
    }
  }

  /// An error here is only told, so that it does not hide the one that ends the run.
  void save_last_step(bool can_resume = true) {
    progress_.status("Saving the last finished step");
    try {
      peers_.wind_down();
      if (unfinished_evaluation_)
        folder_.cut_after("eval_samples.jsonl", *unfinished_evaluation_ - 1);
      follow(coordinator_.interrupt(seconds_now(), folder_.saved_step()));
      if (folder_.saved_step() == 0) return;
      progress_.say(fmt::format("Step {} is saved{}.", folder_.saved_step(),
                                can_resume ? ", and the same command resumes from there" : ""));
    } catch (const std::exception& error) {
      progress_.say(fmt::format("The last steps could not be saved. {}", error.what()));
    }
  }

  [[nodiscard]] std::string advise_on_unsound(int64_t version) const {
    for (const auto& folder : folder_.set_aside_from(version))
      progress_.say(fmt::format("A checkpoint of such weights is now {}.", folder.string()));
    if (version == 0) return "";
    if (folder_.saved_step() == 0) return " Start it with --fresh.";
    return fmt::format(
        " The last sound checkpoint is {}. To start from there, run `cohort export` on "
        "it, give the result as model.path, and add --fresh.",
        folder_.checkpoint_folder(folder_.saved_step()).string());
  }

  void keep_checkpoints(const Coordinator::Actions& actions) {
    if (!actions.finished && !actions.saved) return;
    if (actions.finished) sound_version_ = actions.finished->completions().newest_version;
    if (const auto& saved = actions.saved) {
      folder_.commit(saved->position, task_.inputs, saved->ahead, saved->checksums);
      spdlog::info("saved step {}", saved->position.step);
      // A probe is a few tokens. While the run goes on, its samplers give a better proof.
      if (saved->passed_probe && coordinator_.done()) sound_version_ = saved->position.step;
    }
    folder_.prune(sound_version_);
    coordinator_.skip_to(seconds_now());
  }

  void record(const Coordinator::Actions& actions) {
    for (const auto& [step, group, text] : actions.evaluated_rows) {
      unfinished_evaluation_ = step;
      folder_.append("eval_samples.jsonl", samples_of(step, group, text, task_.text));
    }
    const auto& step = actions.finished;
    const auto& evaluation = actions.evaluated;
    if (!step && !evaluation) return;
    unfinished_evaluation_.reset();
    auto metrics =
        step ? metrics_of(*step, task_.text, config_) : nlohmann::ordered_json{{"step", 0}};
    const int64_t groups = config_.log.samples.value_or(config_.rollout.prompts_per_step);
    for (int64_t i = 0; step && i < std::min(groups, std::ssize(step->groups)); ++i) {
      folder_.append("samples.jsonl",
                     samples_of(step->position.step, step->groups[i], step->texts[i], task_.text));
    }
    if (evaluation) metrics.update(metrics_of(*evaluation, task_.text, config_));
    folder_.append("metrics.jsonl", metrics.dump() + '\n');
    if (step) progress_.show(*step, metrics);
    if (evaluation) progress_.show(*evaluation, metrics);
  }

  const Config& config_;
  RunFolder& folder_;
  Peers& peers_;
  Progress progress_;
  Task task_;
  Coordinator coordinator_;
  std::optional<Loggers> loggers_;
  int64_t failed_version_ = -1;
  int64_t sound_version_ = 0;                     // the newest that has given finite logits
  std::optional<int64_t> unfinished_evaluation_;  // its step, once some of its rows are written
};

Task load_task(const Config& config, const RunFolder& folder, Peers& peers) {
  Progress progress(0);
  progress.status("Loading the model, the data and the rewards");
  peers.start();
  return prepare(peers, config, folder.checkpoint());
}

void lead(Config& config, const Launch& launch, RunFolder& folder, Peers& peers) {
  config.learner.rounding = folder.rounding();
  Task task = load_task(config, folder, peers);
  config.steps = task.text.steps;
  Run run(config, launch, std::move(task), folder, peers);
  try {
    run.take_steps();
    run.finish();
  } catch (const Interrupted&) {
    write_report(folder.path());
    throw;
  } catch (const std::exception& error) {
    write_report(folder.path());
    throw std::runtime_error(error.what());  // work has begun, so nothing is a refusal any more
  }
}

}  // namespace

void train(Config config, bool fresh) {
  const Launch launch = read_launch();
  learner::Options& learner = config.learner;
  const Placement placement(learner.ranks, config.rollout.workers, launch.machines);
  if (launch.machine > 0) return follow_first_machine(config, launch);
  if (launch.machines > 1 && learner.sharding == learner::Sharding::kHybridShard &&
      !learner.shard_size) {
    learner.shard_size = placement.local_shard_size();
  }

  // A job that comes back must not set its own run aside.
  fresh = fresh && !(launch.is_restart() && RunFolder::noted_job(config) == launch.job());

  std::optional<RunFolder> folder;  // it stays locked until the processes have gone
  Peers peers(config, launch, key_of(config, launch, fresh));
  try {
    peers.meet_machines();
    lead(config, launch, folder.emplace(config, fresh), peers);
    peers.say_farewell({});
  } catch (const std::exception& error) {
    peers.say_farewell({exit_status_of(error), fmt::format("The run has ended: {}", error.what())});
    throw;
  }
}

}  // namespace cohort::run
