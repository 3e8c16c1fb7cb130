#include <fmt/format.h>
#include <spdlog/spdlog.h>
#include <sys/prctl.h>

#include <CLI/CLI.hpp>
#include <csignal>
#include <iostream>

#include "run/check.h"
#include "run/child.h"
#include "run/config.h"
#include "run/devices.h"
#include "run/errors.h"
#include "run/evaluate.h"
#include "run/export.h"
#include "run/log.h"
#include "run/progress.h"
#include "run/python.h"
#include "run/rank.h"
#include "run/role.h"
#include "run/sweep.h"
#include "run/train.h"
#include "run/worker.h"

namespace cohort::run {
namespace {

int run_command(int argc, char** argv) {
  if (argc > 1 && std::string_view(argv[1]) == "compare") {
    become(python_command("cohort.compare", {argv + 2, argv + argc}), python_variables());
  }

  CLI::App app("GRPO post-training of language models.", "cohort");
  app.require_subcommand(0, 1);
  app.set_version_flag("--version", [] { return COHORT_VERSION "\n" + describe_build(); });

  std::string config;
  std::vector<std::string> overrides;
  bool fresh = false;
  CLI::App* training =
      app.add_subcommand("train", "Train a model as a YAML file says, or resume that run");
  CLI::App* checking =
      app.add_subcommand("check", "Check the config, model, data and rewards, without training");
  CLI::App* evaluating =
      app.add_subcommand("eval", "Score model.path on data.eval, and print JSON");
  for (CLI::App* command : {training, checking, evaluating}) {
    command->add_option("CONFIG", config, "The YAML file; see docs/config.md")->required();
    command->add_option("OVERRIDES", overrides,
                        "key=value, in place of the file's, such as seed=1");
  }
  checking->callback([&] { check(load_config(config, overrides)); });
  evaluating->callback(
      [&] { evaluate(load_config(config, overrides, /*needs_training_data=*/false)); });
  training->add_flag("--fresh", fresh, "Set an earlier run in the output folder aside");
  training->callback([&] { train(load_config(config, overrides), fresh); });

  int64_t seeds = 3;
  std::string out;
  CLI::App* sweeping =
      app.add_subcommand("sweep", "Train every combination of settings, and compare them");
  sweeping->add_option("CONFIG", config, "The YAML file; see docs/config.md")->required();
  sweeping->add_option("SETTINGS", overrides,
                       "key=a,b, such as optimizer.learning_rate=1e-6,1e-5; a is the baseline");
  sweeping->add_option("--seeds", seeds, "Runs of each combination")
      ->check(CLI::Range(1, 1000))
      ->capture_default_str();
  sweeping->add_option("--output", out, "The folder for all the runs")->required();
  sweeping->callback([&] { sweep(config, overrides, seeds, out); });
  app.add_subcommand("compare", "Compare the convergence of runs, offline");  // for --help

  std::string checkpoint;
  bool merge = false;
  CLI::App* exporting =
      app.add_subcommand("export", "Write a checkpoint as a model or a PEFT adapter");
  exporting->add_option("CHECKPOINT", checkpoint, "RUN/checkpoints/step_N, or RUN for its newest")
      ->required();
  exporting->add_option("OUT", out, "A new folder")->required();
  exporting->add_flag("--merge", merge, "Write a whole model in fp32, with any adapter merged in");
  exporting->callback([&] { export_model(checkpoint, out, merge); });

  std::string address;
  std::string key;
  std::string name;
  CLI::App* rollout = app.add_subcommand("rollout", "Add a rollout worker to a run in progress");
  CLI::App* rank =
      app.add_subcommand("rank")->group("");  // hidden, like --name: `train` starts these
  for (CLI::App* role : {rollout, rank}) {
    role->add_option("--join", address, "HOST:PORT, as in the file `address` of the run's folder")
        ->required();
    role->add_option("--key", key,
                     "The file `key` of the run's folder, or a copy that only you can read");
    role->add_option("--name", name)->group("")->required(role == rank);
  }
  rank->callback([&] { run_rank(read_endpoint(address, key), name); });
  rollout->callback([&] {
    if (!name.empty()) return run_worker(read_endpoint(address, key), name);
    if (key.empty()) throw CLI::RequiredError("--key");
    join_run(std::get<comm::Door>(read_endpoint(address, key)));
  });

  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::ParseError& error) {
    std::string problem = error.what();
    if (problem.starts_with("cohort: ")) problem.erase(0, problem.find(' ') + 1);
    const char* usage = rollout->parsed()     ? "rollout --join ADDRESS --key FILE"
                        : exporting->parsed() ? "export CHECKPOINT OUT [--merge]"
                        : sweeping->parsed()  ? "sweep CONFIG key=a,b ... --seeds N --output DIR"
                        : checking->parsed() || evaluating->parsed()
                            ? "check|eval CONFIG [key=value ...]"
                            : "train CONFIG [key=value ...] [--fresh]";
    throw std::invalid_argument(
        fmt::format("{}. Usage: cohort {}, or see cohort --help.", problem, usage));
  }
  if (!app.get_subcommands().empty()) return 0;
  std::cerr << app.help();
  return kBadInput;
}

}  // namespace
}  // namespace cohort::run

int main(int argc, char** argv) {
  namespace run = cohort::run;
  prctl(PR_SET_NAME, "cohort");                 // a child would be listed as "exe"
  std::ignore = std::signal(SIGPIPE, SIG_IGN);  // a closed pager must not end a run
  std::ignore = std::signal(SIGXFSZ, SIG_IGN);  // a limit on file size is then a failed write
  try {
    run::silence_log();
    return run::run_command(argc, argv);
  } catch (const std::exception& error) {
    spdlog::error(error.what());
    std::cerr << "cohort: " + run::printable(error.what()) + '\n';
    return run::exit_status_of(error);
  }
}
