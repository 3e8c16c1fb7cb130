#include <spdlog/spdlog.h>

#include <CLI/CLI.hpp>
#include <csignal>
#include <iostream>

#include "run/config.h"
#include "run/export.h"
#include "run/log.h"
#include "run/peers.h"
#include "run/progress.h"
#include "run/rank.h"
#include "run/train.h"

namespace cohort::run {
namespace {

constexpr int kFailed = 1;
constexpr int kBadInput = 2;
constexpr int kSignalled = 128;

int run_command(int argc, char** argv) {
  CLI::App app("GRPO post-training of language models.", "cohort");
  app.set_version_flag("--version", COHORT_VERSION);

  std::string config;
  std::vector<std::string> overrides;
  bool fresh = false;
  CLI::App* training =
      app.add_subcommand("train", "Train a model as a YAML file says, or resume that run");
  training->add_option("CONFIG", config, "The YAML file; see docs/config.md")->required();
  training->add_option("OVERRIDES", overrides, "key=value, in place of the file's, such as seed=1");
  training->add_flag("--fresh", fresh, "Set an earlier run in the output folder aside");
  training->callback([&] { train(load_config(config, overrides), fresh); });

  std::string checkpoint;
  std::string out;
  bool merge = false;
  CLI::App* exporting =
      app.add_subcommand("export", "Write a checkpoint as a model or a PEFT adapter");
  exporting->add_option("CHECKPOINT", checkpoint, "RUN/checkpoints/step_N, or RUN for its newest")
      ->required();
  exporting->add_option("OUT", out, "A new folder")->required();
  exporting->add_flag("--merge", merge, "Write a whole model in fp32, with any adapter merged in");
  exporting->callback([&] { export_model(checkpoint, out, merge); });

  std::string address;
  int index = 0;
  CLI::App* rank = app.add_subcommand("rank")->group("");  // hidden: `train` starts these
  rank->add_option("ADDRESS", address)->required();
  rank->add_option("INDEX", index)->required();
  rank->callback([&] { run_rank(address, index); });

  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::ParseError& error) {
    std::string problem = error.what();
    if (problem.starts_with("cohort: ")) problem.erase(0, problem.find(' ') + 1);
    throw std::invalid_argument(std::format(
        "{}. Usage: cohort train CONFIG [key=value ...] [--fresh], or see cohort --help.",
        problem));
  }
  if (!app.get_subcommands().empty()) return 0;
  std::cerr << app.help();
  return kBadInput;
}

int report(const std::exception& error, int status) {
  spdlog::error(error.what());
  std::cerr << "cohort: " << printable(error.what()) << '\n';
  return status;
}

}  // namespace
}  // namespace cohort::run

int main(int argc, char** argv) {
  namespace run = cohort::run;
  std::ignore = std::signal(SIGPIPE, SIG_IGN);  // a closed pager must not end a run
  std::ignore = std::signal(SIGXFSZ, SIG_IGN);  // a limit on file size is then a failed write
  try {
    run::silence_log();
    return run::run_command(argc, argv);
  } catch (const run::Interrupted& error) {
    return run::report(error, run::kSignalled + error.signal);
  } catch (const run::PeerFailure& error) {
    return run::report(error, error.bad_input ? run::kBadInput : run::kFailed);
  } catch (const std::invalid_argument& error) {
    return run::report(error, run::kBadInput);
  } catch (const std::exception& error) {
    return run::report(error, run::kFailed);
  }
}
