#include "run/cli/export.h"

#include <fmt/format.h>
#include <iostream>

#include "base/child.h"
#include "base/errors.h"
#include "base/files.h"
#include "base/python.h"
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
    throw BadInput(
        fmt::format("Writing this checkpoint as a model needs the model that the run began with. "
                    "Put that back where the run found it: its {}",
                    error.what()));
  }
}

/// Writes the model into `target`, which appears whole or not at all.
void write_export(const Checkpoint& checkpoint, const fs::path& target,
                  const ExportOptions& options) {
  fs::create_directories(target.parent_path());
  const TemporaryFolder scratch(make_private_folder(target.string() + ".partial-"));
  std::optional<policy::ModelFiles> base;
  if (needs_base(checkpoint, options)) base = open_base(checkpoint, find_base(checkpoint));
  write_policy(checkpoint, scratch.path() / "model", options, base);
  move_into_place(scratch.path() / "model", target);
}

}  // namespace

std::string model_folder_of(const std::string& path) {
  const fs::path source = path;
  std::error_code ignored;
  const auto has = [&](std::string_view name) { return fs::exists(source / name, ignored); };
  // A script may have saved a model into its run's folder, and the run may have gone on since.
  const bool is_run = has("config.yaml") && has("metrics.jsonl") &&
                      (has("model") || !list_checkpoints(source / "checkpoints").empty());
  const bool is_model = !is_run && (has("config.json") || has(policy::kAdapterConfig));
  if (!source.is_absolute() || is_model || !(has("config.yaml") || has("checkpoints"))) return path;
  const fs::path folder = has("model") ? source : find_checkpoint(source);
  fs::path model = folder / "model";
  try {
    if (!fs::exists(model)) write_export(open_checkpoint(folder), model, {});
  } catch (const std::system_error& error) {
    if (fs::exists(model)) return model;  // another command has written it meanwhile
    throw BadInput(fmt::format(
        "{} could not be written ({}). Put that model elsewhere with `cohort export`, and name it.",
        model.string(), error.code().message()));
  }
  return model;
}

void export_model(const fs::path& source, const fs::path& out, const ExportOptions& options,
                  const std::string& repository) {
  fs::path target = fs::weakly_canonical(fs::absolute(out));
  if (!target.has_filename()) target = target.parent_path();
  if (fs::exists(target) && !(fs::is_directory(target) && fs::is_empty(target))) {
    throw BadInput(
        fmt::format("{} exists already. Choose a new or an empty folder.", out.string()));
  }
  const Checkpoint checkpoint = open_checkpoint(find_checkpoint(source));
  write_export(checkpoint, target, options);
  std::cout << fmt::format("The {} of step {} is in {}\n",
                           has_adapter(checkpoint) && !options.merge ? "adapter" : "model",
                           checkpoint.position.step, target.string());
  warn_of_casting(checkpoint, options);
  if (repository.empty()) return;
  std::cout.flush();
  exec_program(python_command("cohort.publishing", {target, checkpoint.folder, repository}),
               python_variables());
}

Config with_model_folders(Config config) {
  config.model_path = model_folder_of(config.model_path);
  for (auto* path : {&config.model_base, &config.learner.teacher.path}) {
    if (*path) *path = model_folder_of(**path);
  }
  return config;
}

}  // namespace cohort::run
