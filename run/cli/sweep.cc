#include <fmt/format.h>
#include <fmt/ranges.h>
#include <algorithm>
#include <iostream>
#include <nlohmann/json.hpp>

#include "base/child.h"
#include "base/errors.h"
#include "base/files.h"
#include "base/python.h"
#include "base/signals.h"
#include "run/cli/commands.h"
#include "run/cli/sweep_plan.h"
#include "run/report/terminal_text.h"

namespace cohort::run {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

/// Returns the child's exit status. A signal is passed on, so that a run saves before it stops.
/// The child's own deadlines bound the wait until then.
int await(const Child& child, const Signals& signals) {
  while (!signals.received() && !child.ending(100ms)) {
  }
  if (const auto signal = signals.received()) {
    child.signal(*signal);
    std::ignore = child.ending(1h);
    // The run has said why it stopped.
    throw ExitError(Interrupted(*signal).status, "The same command goes on with the sweep.");
  }
  return child.exit_status().value_or(kFailed);
}

void make_output(const fs::path& output) {
  if (fs::exists(output / "metrics.jsonl")) {
    throw BadInput(
        fmt::format("--output is {}, which is a run. Choose another folder.", output.string()));
  }
  std::error_code error;
  fs::create_directories(output, error);
  if (error) {
    throw BadInput(
        fmt::format("Could not make the output {} ({}).", output.string(), error.message()));
  }
}

/// The arguments that have a new run branch from the end of another's equal warm-up, if any has
/// one.
std::vector<std::string> shared_warmup(const Trial& trial, const std::vector<Trial>& trials,
                                       const fs::path& output) {
  if (trial.warmup.empty() || fs::exists(output / trial.name / "metrics.jsonl")) return {};
  for (const Trial& other : trials) {
    const fs::path checkpoint = output / other.name / "checkpoints/step_0";
    if (other.warmup == trial.warmup && fs::exists(checkpoint)) return {"--from", checkpoint};
  }
  return {};
}

/// Returns the names of the runs that failed.
std::vector<std::string> train_all(const fs::path& config, const std::vector<Trial>& trials,
                                   const fs::path& output, const Signals& signals) {
  std::vector<std::string> failed;
  auto left = std::ssize(trials) - std::ranges::count(trials, true, &Trial::is_finished);
  int64_t trained = 0;
  const auto began = Clock::now();
  for (size_t index = 0; index < trials.size(); ++index) {
    const Trial& trial = trials[index];
    std::string line = fmt::format("Run {} of {}: {}", index + 1, trials.size(), trial.name);
    if (trial.is_finished) {
      std::cerr << line << " has finished.\n";
      continue;
    }
    if (trained > 0) {
      const std::chrono::duration<double> each = (Clock::now() - began) / trained;
      line += fmt::format(", about {} left in all", clock_time((each * left).count()));
    }
    std::cerr << '\n' << line << '\n';
    if (trial.inherits_nearest)
      std::cerr << "It uses precision.rounding=nearest, as this sweep's earlier runs did.\n";
    std::vector<std::string> command = {Child::own_program(), "train", fs::absolute(config)};
    command.insert(command.end(), trial.overrides.begin(), trial.overrides.end());
    std::ranges::copy(shared_warmup(trial, trials, output), std::back_inserter(command));
    // Standard output is kept for the comparison.
    if (await(Child(command, {}, Child::Output::kToErrors), signals) != 0) {
      std::cerr << trial.name << " failed, and the sweep goes on.\n";
      failed.push_back(trial.name);
    }
    ++trained;
    --left;
  }
  return failed;
}

/// The runs' folders, with those of the baseline first.
std::vector<std::string> in_order(std::vector<Trial> trials) {
  std::ranges::stable_sort(trials, {}, &Trial::combination);
  std::vector<std::string> names;
  std::ranges::transform(trials, std::back_inserter(names), &Trial::name);
  return names;
}

/// Compares the sweep's own runs.
int compare_all(const std::vector<Trial>& trials, const fs::path& output, const Signals& signals) {
  std::vector<std::string> arguments = {"--html", fs::absolute(output) / "report.html"};
  const size_t options = arguments.size();
  for (const std::string& name : in_order(trials)) {
    const fs::path run = fs::absolute(output) / name;
    if (fs::exists(run / "metrics.jsonl")) arguments.push_back(run);
  }
  if (arguments.size() == options) return kFailed;
  std::cerr << '\n';
  return await(Child(python_command("cohort.comparing", arguments), python_variables()), signals);
}

}  // namespace

void sweep(const fs::path& config, const std::vector<std::string>& settings, int64_t seeds,
           const fs::path& output) {
  const std::vector<Trial> trials = plan_sweep(config, settings, seeds, output);
  make_output(output);
  // From this, `cohort compare` takes the same baseline.
  replace_text(output / "sweep.json", nlohmann::json{{"runs", in_order(trials)}}.dump(2) + '\n');
  const Signals signals(/*needs_parent=*/false);
  const std::vector<std::string> failed = train_all(config, trials, output, signals);
  const int status = compare_all(trials, output, signals);
  if (!failed.empty()) {
    const std::string names = fmt::format("{}", fmt::join(failed, ", "));
    throw std::runtime_error(
        fmt::format("{} of {} runs failed: {:.1000}. The same command tries them again. A sweep "
                    "has no --fresh: to start a run anew, move its folder out of {}.",
                    failed.size(), trials.size(), names, output.string()));
  }
  if (status != 0) throw std::runtime_error("The runs have finished, but could not be compared.");
}

}  // namespace cohort::run
