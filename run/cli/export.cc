#include "run/cli/export.h"

#include <fmt/format.h>
#include <iostream>

#include "base/errors.h"
#include "base/files.h"
#include "run/cluster/text_worker_client.h"

namespace cohort::run {
namespace {

namespace fs = std::filesystem;

/// The folder of the model that the run began with. An adapter's own settings name it.
fs::path find_base(const Checkpoint& checkpoint) {
  const comm::FindModel request =
      has_adapter(checkpoint)
          ? comm::FindModel{fs::absolute(checkpoint.settings()), /*weights=*/true}
          : comm::FindModel{.path = checkpoint.config.model_path,
                            .weights = true,
                            .commit = checkpoint.inputs.revision};
  try {
    return std::get<comm::ModelFound>(TextWorkerClient(checkpoint.config.timeout_s).ask(request))
        .folder;
  } catch (const ExitError& error) {
    if (error.status != kBadInput) throw;
    throw BadInput(fmt::format(
        "This export needs the model that the run began with, where the run found it. {}",
        error.what()));
  }
}

fs::path find_checkpoint(const fs::path& source) {
  const auto of_run = list_checkpoints(source / "checkpoints");
  if (!of_run.empty()) return of_run.rbegin()->second;
  if (fs::exists(source / "manifest.json") || fs::exists(source / "settings")) return source;
  std::string others;
  for (const auto& [step, folder] : list_checkpoints(source.parent_path())) {
    others += fmt::format("{} step_{}", others.empty() ? "; beside it are" : ",", step);
  }
  if (!list_checkpoints(source / "../checkpoints").empty()) others = "; give the folder above it";
  throw BadInput(fmt::format(
      "{} is {}{}.", source.string(),
      fs::exists(source) ? "neither a checkpoint nor a run that has one" : "missing", others));
}

}  // namespace

void export_model(const fs::path& source, const fs::path& out, const ExportOptions& options) {
  fs::path target = fs::weakly_canonical(fs::absolute(out));
  if (!target.has_filename()) target = target.parent_path();
  if (fs::exists(target) && !(fs::is_directory(target) && fs::is_empty(target))) {
    throw BadInput(
        fmt::format("{} exists already. Choose a new or an empty folder.", out.string()));
  }
  const Checkpoint checkpoint = open_checkpoint(find_checkpoint(source));
  fs::create_directories(target.parent_path());
  const TemporaryFolder scratch(make_private_folder(target.string() + ".partial-"));
  std::optional<policy::ModelFiles> base;
  if (needs_base(checkpoint, options)) base = open_base(checkpoint, find_base(checkpoint));
  write_policy(checkpoint, scratch.path() / "model", options, base);
  move_into_place(scratch.path() / "model", target);
  std::cout << fmt::format("The {} of step {} is in {}\n",
                           has_adapter(checkpoint) && !options.merge ? "adapter" : "model",
                           checkpoint.position.step, target.string());
  warn_of_casting(checkpoint, options);
}

}  // namespace cohort::run
