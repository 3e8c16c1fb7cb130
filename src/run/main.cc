#include <spdlog/spdlog.h>

#include <CLI/CLI.hpp>
#include <csignal>
#include <iostream>

#include "run/config.h"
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
  CLI::App* training = app.add_subcommand("train", "Train a model, as a YAML file says");
  training->add_option("CONFIG", config, "The YAML file; see docs/config.md")->required();
  training->add_option("OVERRIDES", overrides, "key=value, in place of the file's, such as seed=1");
  training->add_flag("--fresh", fresh, "Set an earlier run in the output folder aside");
  training->callback([&] { train(load_config(config, overrides), fresh); });

  std::string address;
  CLI::App* rank = app.add_subcommand("rank")->group("");  // hidden: `train` starts these
  rank->add_option("ADDRESS", address)->required();
  rank->callback([&] { run_rank(address); });

  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::ParseError& error) {
    throw std::invalid_argument(std::format("{}; see cohort --help.", error.what()));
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
  try {
    run::silence_log();
    return run::run_command(argc, argv);
  } catch (const run::Interrupted& error) {
    return run::report(error, run::kSignalled + error.signal);
  } catch (const std::invalid_argument& error) {
    return run::report(error, run::kBadInput);
  } catch (const std::exception& error) {
    return run::report(error, run::kFailed);
  }
}
