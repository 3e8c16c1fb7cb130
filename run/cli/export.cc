#include "run/cli/export.h"

#include <fmt/format.h>
#include <iostream>

#include "base/errors.h"
#include "base/files.h"
#include "run/cluster/text_worker_client.h"

namespace cohort::run {
namespace {

namespace fs = std::filesystem;

/// The base of a LoRA run, which its checkpoints leave out.
policy::ModelFiles find_base(const Checkpoint& checkpoint) {
  TextWorkerClient text_worker(checkpoint.config.timeout_s);
  const auto found = std::get<comm::ModelFound>(
      text_worker.ask(comm::FindModel{fs::absolute(checkpoint.settings()), /*weights=*/true}));
  policy::ModelFiles base(found.folder, {}, model_of(checkpoint).tied_head);
  if (base.fingerprint() != checkpoint.inputs.model) {
    throw BadInput(fmt::format("{} now holds other weights than {} was trained on.", found.base,
                               checkpoint.folder.string()));
  }
  return base;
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
  if (options.merge && has_adapter(checkpoint)) base = find_base(checkpoint);
  write_policy(checkpoint, scratch.path() / "model", options, std::move(base));
  move_into_place(scratch.path() / "model", target);
  std::cout << fmt::format("The {} of step {} is in {}\n",
                           has_adapter(checkpoint) && !options.merge ? "adapter" : "model",
                           checkpoint.position.step, target.string());
  warn_of_casting(checkpoint, options);
}

}  // namespace cohort::run
