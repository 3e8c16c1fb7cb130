#include <spdlog/spdlog.h>

#include <fmt/format.h>
#include <iostream>

#include "base/errors.h"
#include "base/log.h"
#include "comm/protocol/peer_names.h"
#include "learner/objective.h"
#include "run/cli/commands.h"
#include "run/cli/export.h"
#include "run/cli/memory_report.h"
#include "run/cli/recorder.h"
#include "run/cli/saver.h"
#include "run/cli/start_up.h"
#include "run/cluster/follower.h"
#include "run/cluster/peers.h"
#include "run/coordinator/coordinator.h"
#include "run/coordinator/scores.h"
#include "run/coordinator/update.h"
#include "run/report/loggers.h"
#include "run/report/progress.h"
#include "run/report/report.h"
#include "run/report/terminal_text.h"
#include "run/store/model_writer.h"
#include "run/store/run_folder.h"

namespace cohort::run {
namespace {

double seconds_now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

/// The run's key, if it needs TCP. A resume keeps the key, so that copies on other machines stay
/// valid.
std::optional<comm::CurveKey> key_of(const RunPlan& plan, const Launch& launch, bool fresh) {
  if (!plan.takes_workers() && launch.machines == 1) return {};
  try {
    if (!fresh)
      return comm::CurveKey::read(std::filesystem::path(plan.output.value_or("")) / "key");
  } catch (const BadInput& error) {
    spdlog::info(error.what());  // there is none yet, or others may have read it
  }
  return comm::CurveKey::generate();
}

Coordinator::Start start_of(const RunPlan& plan, const RunFolder& folder, const Task& task,
                            const Recorder& recorder) {
  Coordinator::Start start{
      first_position(plan),       {},
      task.prepared.vocab_size,   [&folder](int64_t step) { return folder.saving_folder(step); },
      task.prepared.eval_prompts, std::bind_front(&Recorder::is_best, &recorder)};
  if (const auto& checkpoint = folder.checkpoint()) {
    start.position = checkpoint->position;
    start.prefetched = checkpoint->prefetched;
    start.user_state = checkpoint->user_state;
  }
  return start;
}

/// Carries out the Coordinator's actions: it passes messages to and from the peers, and writes the
/// run's files.
class Run {
 public:
  Run(const RunPlan& plan, const Launch& launch, Task task, RunFolder& folder, Peers& peers,
      CallerLink& caller)
      : plan_(plan),
        caller_(caller),
        folder_(folder),
        peers_(peers),
        progress_(plan.steps, task.prepared.reward_names, /*shows_scores=*/!plan.caller.leads),
        task_(std::move(task)),
        recorder_(plan, task_.prepared, folder, progress_),
        saver_(plan, folder, progress_),
        coordinator_(plan, open(launch)) {}

  void take_steps() {
    try {
      for (auto paused = run(coordinator_.start(seconds_now())); paused;) {
        const CallerLink::Command command = ask_caller(*paused);
        paused = std::visit([&](const auto& each) { return obey(each); }, command);
      }
    } catch (const PeerFailure& failure) {
      if (failure.non_finite_version)
        throw std::runtime_error(failure.what() +
                                 advise_on_non_finite(*failure.non_finite_version));
      if (failure.ranks_can_save) save_last_step();
      throw;
    } catch (const Saver::LastSaveFailed&) {
      throw;
    } catch (const Interrupted&) {
      // A signal's exit status tells the caller that the run can go on from where it stopped.
      // A loss in Python may be needed to finish the step. A script no longer answers by now.
      const auto loss = learner::loss_function_of(plan_.learner.grpo);
      if (!save_last_step(
              /*can_resume=*/true,
              /*keeps_text_worker=*/loss && !comm::is_of_script(*loss) && !lacks_text_worker_))
        throw std::runtime_error("The run has stopped without its last save.");
      throw;
    } catch (const learner::NonFiniteGradients&) {
      save_last_step(/*can_resume=*/false);
      throw;
    } catch (const std::exception&) {
      save_last_step();
      throw;
    }
  }

  void finish() {
    peers_.stop();
    if (const int64_t step = coordinator_.step().position.step; step < plan_.steps) {
      saver_.finish(step);
      end_report("A callback has stopped it.");
      return;
    }
    const auto model = folder_.save_model();
    saver_.finish(plan_.steps);
    std::cout << recorder_.closing_lines();
    if (end_report(""))
      std::cout << "The curves are in " << (folder_.path() / "report.html").string() << '\n';
    std::cout << "The model is in " << model.string() << '\n';
    if (const auto& checkpoint = folder_.checkpoint()) warn_of_casting(*checkpoint, {});
  }

  /// Has report.html written for the last time. Returns whether that worked.
  bool end_report(const std::string& error) { return report_ && report_->finish(printable(error)); }

 private:
  /// Has the ranks load their weights, and opens the folder. Returns where the run begins.
  Coordinator::Start open(const Launch& launch) {
    progress_.status("Loading the weights");
    const auto& checkpoint = folder_.checkpoint();
    std::vector<std::string> notices = task_.warnings;
    start_ranks(peers_, plan_, task_);

    if (const auto earlier = folder_.open(collect_settings(peers_, task_), task_.source.folder)) {
      notices.push_back("The earlier run is now " + earlier->string());
    }
    if (!launch.id.empty()) folder_.note_job(launch.job());
    if (launch.machines > 1) {
      notices.push_back(fmt::format("Machines: {}, workers: {}, replicas × shards: {} × {}",
                                    launch.machines, plan_.rollout.workers,
                                    plan_.learner.ranks / plan_.learner.shards(),
                                    plan_.learner.shards()));
    }
    open_log(folder_.log_file("coordinator"));
    open_log_of(comm::kTextWorker);
    for (int64_t rank = 0; rank < plan_.learner.ranks; ++rank) open_log_of(comm::rank_name(rank));
    for (const std::string& line : notices) progress_.say(line);
    const int64_t step = checkpoint ? checkpoint->position.step : plan_.first_step();
    announce(step);
    if (step < plan_.steps) loggers_.emplace(plan_.log, folder_.link(), last_line_of(step) + 1);
    report_.emplace(folder_.link());
    peers_.admit_workers();
    return start_of(plan_, folder_, task_, recorder_);
  }

  void open_log_of(const std::string& peer) {
    peers_.send({peer, comm::OpenLog{folder_.log_file(peer)}});
  }

  void announce(int64_t step) {
    if (plan_.precision == policy::Precision::kBf16Pure) {
      progress_.say("Warning: bf16-pure rounds most updates away. Use bf16-mixed to train well.");
    }
    const std::string folder = folder_.path();
    if (step == plan_.first_step()) {
      progress_.say(fmt::format("Training into {} (rows: {}, on {})", folder, task_.prepared.rows,
                                peers_.on_gpus() ? "GPUs" : "the CPU"));
    } else if (folder_.branches()) {
      progress_.say(fmt::format("Training into {}, from {} of {}", folder, plan_.name_of_step(step),
                                plan_.from.string()));
    } else if (step < plan_.steps) {
      progress_.say(fmt::format("Resuming {} after {}", folder, plan_.name_of_step(step)));
    } else if (!plan_.caller.leads) {
      progress_.say(fmt::format(
          "{} has finished its {} steps. Raise steps to extend it, or add --fresh to start again.",
          folder, step));
    }
    if (step < plan_.steps) progress_.say("Open report.html there to follow the run.");
    if (const auto& tcp = peers_.tcp(); tcp && plan_.takes_workers() && step < plan_.steps) {
      folder_.advertise(tcp->place.text(), tcp->key.secret());
      progress_.say(fmt::format("To add a worker: cohort rollout --join {} --key {}/key",
                                tcp->place.text(), folder));
    }
    progress_.status(step < 0 ? "warm-up" : fmt::format("step {}/{}", step, plan_.steps));
  }

  CallerLink::Command ask_caller(const Coordinator::Paused& paused) {
    const Step& step = coordinator_.step();
    const CallerLink::Paused event{
        step.groups.empty() ? nullptr : recorder_.preview(step), step.update_totals.by_update,
        paused.evaluation ? recorder_.preview(*paused.evaluation) : nullptr};
    auto command = caller_.ask(event, Seconds(plan_.timeout_s), [&] {
      peers_.check_signals();
      write_model_if_asked();
    });
    coordinator_.skip_to(seconds_now());
    return command;
  }

  using Pause = std::optional<Coordinator::Paused>;

  Pause obey(CallerLink::GoOn /*command*/) { return run(coordinator_.go_on()); }
  Pause obey(CallerLink::Stop /*command*/) { return run(coordinator_.stop()); }
  Pause obey(CallerLink::Evaluate command) {
    return run(coordinator_.evaluate(command.is_recorded));
  }

  Pause obey(CallerLink::Save /*command*/) {
    Pause pause = run(coordinator_.save_now());
    if (folder_.saved_step() == coordinator_.step().position.step) saver_.save_for_trainer();
    return pause;
  }

  /// A reward may want the model too, so this is served at any time.
  void write_model_if_asked() {
    const std::optional<std::filesystem::path> folder = caller_.take_model_request();
    if (!folder) return;
    const TemporaryFolder masters(folder_.masters_folder());
    peers_.write_masters(plan_.learner.shards(), masters.path());
    folder_.write_model_of_masters(masters.path(), *folder);
    caller_.report_model_written();
  }

  /// Goes on until the run pauses, or is done.
  Pause run(Coordinator::Actions actions) {
    while (true) {
      for (comm::Envelope& envelope : actions.messages) peers_.send(std::move(envelope));
      recorder_.record(actions);
      saver_.record(actions);
      if (actions.finished) text_worker_losses_ = 0;
      if (actions.saved && !saver_.settle(*actions.saved)) {
        actions = coordinator_.save_again();
        continue;
      }
      if (actions.finished || actions.evaluated || actions.saved)
        coordinator_.skip_to(seconds_now());
      if (actions.saved) {
        actions = coordinator_.end_save();
        continue;
      }
      if (actions.paused || coordinator_.done()) return std::move(actions.paused);
      const comm::Envelope envelope = receive();
      handle_peer_event(envelope);
      actions = coordinator_.handle(envelope, seconds_now());
      if (actions.dismisses_sender) {
        peers_.dismiss({envelope.peer, fmt::format("sent a {} message that does not fit the run",
                                                   comm::name_of(envelope.message))});
      }
    }
  }

  /// Returns the next message, or a Lost once a new text worker is ready in place of a lost one.
  comm::Envelope receive() {
    constexpr int kMaxLossesInAStep = 3;
    for (bool is_lost = false;; is_lost = true) {
      try {
        if (!is_lost)
          return peers_.receive([&] { return coordinator_.awaited(); },
                                [&] { write_model_if_asked(); });
        lacks_text_worker_ = true;
        replace_text_worker(peers_, task_);
        lacks_text_worker_ = false;
        open_log_of(comm::kTextWorker);
        return {comm::kTextWorker, comm::Lost{}};
      } catch (const PeerFailure& failure) {
        // Users' state is lost with it, and only a checkpoint has the weights that go with theirs.
        if (!failure.is_loss_of_text_worker || plan_.keeps_state ||
            ++text_worker_losses_ == kMaxLossesInAStep)
          throw;
        progress_.say(fmt::format("{} A new one takes its place.", failure.what()));
      }
    }
  }

  /// Initializes a worker that has connected, and tells the user of workers that join or are lost,
  /// of reward failures and of failed broadcasts.
  void handle_peer_event(const comm::Envelope& envelope) {
    const auto& [peer, message] = envelope;
    if (std::holds_alternative<comm::Hello>(message)) {
      peers_.send({peer, make_init_sampler(plan_, task_, peers_.machine_info_of(peer))});
      if (comm::is_joiner(peer)) {
        progress_.say(peer + " has joined.");
      } else {
        open_log_of(peer);
      }
    } else if (const auto* scored = std::get_if<comm::Scored>(&message)) {
      progress_.show(*scored, task_.prepared);
    } else if (const auto* lost = std::get_if<comm::Lost>(&message);
               lost != nullptr && comm::is_worker(peer)) {
      progress_.say(lost->how);
    } else if (const auto* synced = std::get_if<comm::Synced>(&message);
               synced != nullptr && synced->broadcast_error &&
               std::exchange(failed_version_, synced->version) != synced->version) {
      progress_.say(fmt::format(
          "The broadcast of version {} failed, so workers fetch it over ZeroMQ.", synced->version));
    }
  }

  /// Saves the last finished step as the run ends. An error here is only printed, so that it does
  /// not hide the one that ends the run. Returns false if the save could not be written.
  bool save_last_step(bool can_resume = true, bool keeps_text_worker = false) {
    const bool is_saved = try_last_save(can_resume, keeps_text_worker);
    peers_.await_text_worker();
    return is_saved;
  }

  bool try_last_save(bool can_resume, bool keeps_text_worker) {
    progress_.status("Saving the last finished step");
    try {
      peers_.wind_down(keeps_text_worker);
      recorder_.drop_unfinished_evaluation();
      run(coordinator_.interrupt(seconds_now(), folder_.saved_step(), keeps_text_worker));
      if (!folder_.has_saved()) return true;
      if (plan_.caller.wants_checkpoints) saver_.save_for_trainer();
      const char* way =
          plan_.caller.leads ? "train(resume_from_checkpoint=True)" : "the same command";
      progress_.say(fmt::format("{} is saved{}.",
                                capitalized(plan_.name_of_step(folder_.saved_step())),
                                can_resume ? fmt::format(", and {} resumes from there", way) : ""));
    } catch (const Saver::LastSaveFailed& error) {
      progress_.say(error.what());
      return false;
    } catch (const std::exception& error) {
      progress_.say(fmt::format("The last steps could not be saved. {}", error.what()));
    }
    return true;
  }

  [[nodiscard]] std::string advise_on_non_finite(int64_t version) const {
    for (const auto& folder : folder_.set_aside_from(version))
      progress_.say(fmt::format("A checkpoint of such weights is now {}.", folder.string()));
    if (version == plan_.first_step()) return " Check the model's files.";
    const std::string remedy =
        fmt::format(" They are those of {}. A new run needs a lower {}.learning_rate.",
                    plan_.name_of_step(version), version > 0 ? "optimizer" : "warmup");
    if (!folder_.has_saved() || version <= 0) return remedy + " Start it with --fresh.";
    return fmt::format(
        "{} The last checkpoint with finite weights is {}. To go on from there with a lower "
        "learning rate, give it to --from, with another output.",
        remedy, folder_.checkpoint_folder(folder_.saved_step()).string());
  }

  const RunPlan& plan_;
  CallerLink& caller_;
  RunFolder& folder_;
  Peers& peers_;
  Progress progress_;
  Task task_;
  Recorder recorder_;
  Saver saver_;
  std::optional<Loggers> loggers_;
  std::optional<LiveReport> report_;
  Coordinator coordinator_;         // after all that open() uses
  int64_t failed_version_ = -1;     // the last version whose broadcast failed
  bool lacks_text_worker_ = false;  // as one is being replaced
  int text_worker_losses_ = 0;      // since the last step ended
};

Task load_task(const RunPlan& plan, const RunFolder& folder, Peers& peers) {
  Progress progress;
  progress.status("Loading the model, the data and the rewards");
  peers.start();
  return prepare(peers, plan, folder.checkpoint());
}

void run_on_first_machine(RunPlan plan, const Launch& launch, RunFolder& folder, Peers& peers,
                          CallerLink& caller) {
  const Placement placement(plan.learner.ranks, plan.rollout.workers, launch.machines);
  plan.settle_weights(folder.rounding(), launch.machines > 1
                                             ? std::optional(placement.local_shard_size())
                                             : std::nullopt);
  const Hardware host = this_machine(plan, {});  // before the ranks take their memory
  Task task = load_task(plan, folder, peers);
  plan.settle_code(task.prepared);
  if (folder.checkpoint()) plan.keep_memory_choices(folder.checkpoint()->config.learner);
  fit_to_memory(plan, workload_of(task), peers.on_gpus() ? gpus_of(peers.machines()) : host);
  plan.settle_work(task.prepared.steps,
                   folder.checkpoint() ? folder.checkpoint()->position : Position(),
                   peers.on_gpus());
  std::ranges::copy(folder.take_inputs(plan, inputs_of(task, folder.checkpoint())),
                    std::back_inserter(task.warnings));
  Run run(plan, launch, std::move(task), folder, peers, caller);
  try {
    run.take_steps();
    run.finish();
  } catch (const Interrupted& signal) {
    run.end_report(signal.what());
    throw;
  } catch (const std::exception& error) {
    run.end_report(error.what());
    throw std::runtime_error(error.what());  // work has begun, so this is not BadInput
  }
}

}  // namespace

void train(const Config& requested, bool fresh, CallerLink& caller) {
  const Launch launch = read_launch();
  // Every machine refuses a run that does not fit on the machines, without waiting for the others.
  std::ignore = Placement(requested.learner.ranks, requested.rollout.workers, launch.machines);
  if (launch.machine > 0) {
    follow_first_machine(requested, launch);
    return;
  }

  // A job that the scheduler restarts must not set its own run aside.
  fresh = fresh && !(launch.is_restart() && RunFolder::noted_job(requested) == launch.job());

  const RunPlan plan{with_model_folders(requested), RunMode::kTrain, caller.options()};
  std::optional<RunFolder> folder;  // it stays locked until the processes have gone
  Peers peers(plan, launch, key_of(plan, launch, fresh));
  try {
    peers.meet_machines();
    run_on_first_machine(plan, launch, folder.emplace(plan, fresh, plan.caller.resume_step), peers,
                         caller);
    peers.announce_end({});
  } catch (const std::exception& error) {
    peers.announce_end({exit_status_of(error), fmt::format("The run has ended: {}", error.what())});
    throw;
  }
}

}  // namespace cohort::run
