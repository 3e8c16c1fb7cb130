#include "run/store/run_folder.h"

#include <fmt/format.h>
#include <algorithm>
#include <fstream>

#include "base/errors.h"
#include "base/json_file.h"
#include "run/store/best_model.h"
#include "run/store/branch.h"
#include "run/store/migration.h"
#include "run/store/model_writer.h"
#include "run/store/resume.h"
#include "run/store/trainer_checkpoint.h"

namespace cohort::run {
namespace {

namespace fs = std::filesystem;

constexpr std::array kLineFiles = {"metrics.jsonl", "samples.jsonl", "eval_samples.jsonl"};
constexpr const char* kWarnings = "logs/warnings.jsonl";
constexpr const char* kTrunkMetrics = "trunk_metrics.jsonl";
constexpr const char* kUsedBy = "used_by";
constexpr const char* kScratch = "checkpoints/.partial";

/// What a run would replace, in the order in which it is set aside. The last two go last, so that
/// a kill meanwhile leaves a folder that is still taken for a run.
constexpr std::array kOwnNames = {
    "model",   "checkpoints", "samples.jsonl", "eval_samples.jsonl", "report.html",  "key",
    "address", "branch.json", kTrunkMetrics,   "config.yaml",        "metrics.jsonl"};

/// Folders that a run only adds to, so a job's script may have created them.
constexpr std::array kSharedNames = {"logs", "tensorboard", "wandb"};

/// The entries of a folder that belong to the run in it.
std::vector<fs::path> entries_of_run(const fs::path& folder) {
  std::vector<fs::path> entries;
  for (const fs::path& entry : fs::directory_iterator(folder)) {
    const std::string name = entry.filename();
    if (name.starts_with("model.old-") || name.starts_with("best.old-") ||
        std::ranges::count(kSharedNames, name) > 0)
      entries.push_back(entry);
  }
  for (const auto& [step, entry] : list_trainer_checkpoints(folder)) entries.push_back(entry);
  if (read_best(folder / "best")) entries.push_back(folder / "best");
  for (const char* name : kOwnNames) {
    if (fs::exists(folder / name)) entries.push_back(folder / name);
  }
  return entries;
}

bool holds_run(const fs::path& folder) {
  const auto checkpoints = list_checkpoints(folder / "checkpoints");
  return (fs::exists(folder / "config.yaml") && fs::exists(folder / "metrics.jsonl")) ||
         (!checkpoints.empty() && fs::exists(checkpoints.rbegin()->second / "manifest.json"));
}

void refuse_names_in_use(const fs::path& folder) {
  std::vector<std::string> names(kOwnNames.begin(), kOwnNames.end());
  if (read_best(folder / "best")) names.emplace_back("best");
  for (const std::string& name : names) {
    if (!fs::exists(folder / name) || fs::is_empty(folder / name)) continue;
    throw BadInput(
        fmt::format("output is {}, which holds no run, but has a {} that a run would replace. Move "
                    "that, or choose another output.",
                    folder.string(), name));
  }
}

bool is_inside(const fs::path& path, const fs::path& folder) {
  const fs::path resolved = fs::weakly_canonical(path);
  return std::ranges::mismatch(folder, resolved).in1 == folder.end();
}

void refuse_inputs_of_run(Config config, const fs::path& folder) {
  std::vector<std::string> inputs = {config.model_path, config.model_base.value_or(""),
                                     config.learner.teacher.path.value_or(""),
                                     config.data.chat_template.value_or(""), config.from};
  for (const auto* sources : {&config.data.train, &config.data.eval, &config.warmup.data}) {
    for (const comm::DataSource& source : *sources) inputs.push_back(source.path);
  }
  for (const std::string* file : config.users_code()) inputs.push_back(*file);
  for (const fs::path& entry : entries_of_run(folder)) {
    for (const std::string& input : inputs) {
      if (!input.starts_with('/') || !is_inside(input, entry)) continue;
      throw BadInput(
          fmt::format("The run needs {}, which would move with the earlier run in that folder. "
                      "Choose another output.",
                      input));
    }
  }
}

/// Keeps the checkpoints whose models the run needs from being pruned by their own runs.
void note_use_of_checkpoints(const Config& config, const fs::path& run) {
  for (const fs::path model : {config.model_path, config.model_base.value_or(""),
                               config.learner.teacher.path.value_or("")}) {
    const fs::path checkpoint = model.parent_path();
    if (!model.is_absolute() || !fs::exists(checkpoint / "shard_0.safetensors")) continue;
    // Without a check, since that run's folder may be another user's.
    std::ofstream(checkpoint / kUsedBy, std::ios::app) << run.string() << '\n';
  }
}

fs::path unused_name(const fs::path& path) {
  for (int count = 1;; ++count) {
    fs::path candidate = fmt::format("{}.old-{}", path.string(), count);
    if (!fs::exists(candidate)) return candidate;
  }
}

/// The bytes before the lines of later steps, and before a last line that was cut short.
size_t size_up_to(const fs::path& file, int64_t step) {
  std::ifstream stream(file, std::ios::binary);
  size_t kept = 0;
  for (std::string line; std::getline(stream, line) && !stream.eof(); kept += line.size() + 1) {
    constexpr std::string_view kStart = R"({"step":)";
    if (line.starts_with('\0')) break;  // what a loss of power leaves
    if (line.starts_with(kStart) && std::strtoll(&line[kStart.size()], nullptr, 10) > step) break;
  }
  return kept;
}

/// The lines of a .jsonl file up to those of `step`, or none if it is missing.
std::string lines_up_to(const fs::path& file, int64_t step) {
  std::string lines(size_up_to(file, step), '\0');
  std::ifstream(file, std::ios::binary).read(lines.data(), std::ssize(lines));
  return lines;
}

bool has_metrics_after(const fs::path& folder, int64_t step) {
  const fs::path file = folder / "metrics.jsonl";
  return fs::exists(file) && size_up_to(file, step) < fs::file_size(file);
}

}  // namespace

RunFolder::RunFolder(const Config& config, bool fresh, std::optional<int64_t> resume_step)
    : output_(fs::weakly_canonical(config.output.value_or(""))),
      rounding_(config.learner.rounding_or_default()) {
  if (fs::exists(output_) && !fs::is_directory(output_)) {
    throw BadInput(fmt::format("output is {}, which is not a folder.", output_.string()));
  }
  if (fs::exists(output_)) lock_.emplace(output_);
  refuse_foreign_best(config, output_);
  if (holds_run(output_)) {
    replaces_run_ = fresh;
    if (!fresh) prepare_resume(config, resume_step);
    if (replaces_run_) refuse_inputs_of_run(config, output_);
  } else {
    refuse_names_in_use(output_);
  }
  branches_ = !config.from.empty() && !checkpoint_;
  if (branches_) {
    if (config.from == output_) refuse_other_trunk(config, output_);
    checkpoint_ = open_trunk(config);
    rounding_ = checkpoint_->config.learner.rounding_or_default();
  }
  if (!config.epochs && !config.updates) refuse_fewer_steps(config);
}

void RunFolder::prepare_resume(const Config& config, std::optional<int64_t> step) {
  const auto all = list_checkpoints(output_ / "checkpoints");
  if (step) {
    checkpoint_ = open_checkpoint(checkpoint_folder(*step));
  } else if (!all.empty()) {
    checkpoint_ = open_checkpoint(all.rbegin()->second);
  }
  // A run that failed before its first step has nothing to keep, so its config may be fixed. One
  // with steps but no checkpoint starts again, and is set aside.
  replaces_run_ = !checkpoint_ && has_metrics_after(output_, 0);
  if (checkpoint_ || replaces_run_) {
    if (!config.from.empty()) refuse_other_trunk(config, output_);
    const Config stored = checkpoint_ ? checkpoint_->config : load_stored_config(output_);
    refuse_changed_settings(stored, config, output_);
    rounding_ = stored.learner.rounding_or_default();
  }
  if (!checkpoint_ && fs::exists(output_ / "model")) {
    throw BadInput(
        fmt::format("{} holds a finished run without checkpoints. Add --fresh to set it aside, or "
                    "choose another output.",
                    output_.string()));
  }
}

std::vector<std::string> RunFolder::take_inputs(const Config& resolved, Inputs inputs) {
  refuse_fewer_steps(resolved);  // with `epochs` or `updates`, the steps are known only now
  config_ = resolved;
  inputs_ = std::move(inputs);
  if (!checkpoint_) return {};
  std::vector<std::string> notices = compare_inputs(*checkpoint_, config_, inputs_, branches_);
  if (branches_ && fit_to_inputs(*checkpoint_, config_, inputs_))
    notices.emplace_back("The branch has other data than its trunk, and begins at their start.");
  std::optional<Best>& best = checkpoint_->best;
  const bool are_comparable = has_same_scores(*checkpoint_, config_, inputs_);
  if (best && (!are_comparable || config_.checkpoint.best.value_or(best->metric) != best->metric)) {
    if (config_.checkpoint.best && !branches_) {
      notices.push_back(fmt::format(
          "The rewards, the held-out rows or the metric have changed, so the contest for best/ "
          "starts anew. The model of step {} will be kept as best.old-N/.",
          best->step));
    }
    best.reset();
  }
  best_ = best;
  if (are_comparable) {
    if (checkpoint_->history.is_object()) history_ = checkpoint_->history;
  } else {
    history_["comparable_after"] = std::max<int64_t>(0, checkpoint_->position.step);
  }
  return notices;
}

void RunFolder::refuse_fewer_steps(const Config& config) const {
  if (!checkpoint_) return;
  if (branches_ && checkpoint_->position.step >= config.steps) {
    throw BadInput(fmt::format("steps is {}, but that counts the {} steps up to {}. Raise it.",
                               config.steps, checkpoint_->position.step,
                               checkpoint_->folder.string()));
  }
  if (checkpoint_->position.step > config.steps) {
    throw BadInput(
        fmt::format("steps is {}, but the run in {} has taken {}. Raise it, or add --fresh.",
                    config.steps, output_.string(), checkpoint_->position.step));
  }
}

void RunFolder::create() {
  std::error_code error;
  fs::create_directories(output_, error);
  if (error) {
    throw BadInput(
        fmt::format("Could not make the output {} ({}).", output_.string(), error.message()));
  }
  lock_.emplace(output_);
  if (holds_run(output_)) {
    throw BadInput(fmt::format("Another run has taken {}.", output_.string()));
  }
}

fs::path RunFolder::set_run_aside() const {
  const std::vector<fs::path> entries = entries_of_run(path());
  fs::path earlier = unused_name(path());
  std::error_code error;
  fs::create_directory(earlier, error);
  if (!error) fs::rename(entries.front(), earlier / entries.front().filename(), error);
  if (error) {  // the output is a mount point, or its parent cannot be written
    fs::remove(earlier, error);
    earlier = unused_name(path() / "run");
    fs::create_directory(earlier);
  }
  for (const fs::path& entry : entries_of_run(path()))
    fs::rename(entry, earlier / entry.filename());
  return earlier;
}

std::optional<fs::path> RunFolder::open(FileTexts settings, fs::path base_folder) {
  settings_ = std::move(settings);
  base_folder_ = std::move(base_folder);
  if (!lock_) create();
  std::optional<fs::path> earlier = replaces_run_ ? std::optional(set_run_aside()) : std::nullopt;
  const fs::path folder = path();
  const int64_t step = checkpoint_ ? checkpoint_->position.step : config_.first_step();
  // First of all, since what a kill left may have filled the disk.
  fs::remove_all(folder / kScratch);
  fs::remove_all(folder / "model.partial");
  if (checkpoint_) std::ignore = set_aside_from(step + 1);
  // model/ exists only while the run is finished, so it is never that of another step.
  const bool is_finished = step == config_.steps && !has_metrics_after(folder, step);
  if (!is_finished && fs::exists(folder / "model")) {
    fs::rename(folder / "model", unused_name(folder / "model"));
  }
  fs::remove(folder / "address");
  const bool is_new = !checkpoint_ || branches_;
  const int64_t last_line = is_new ? std::numeric_limits<int64_t>::min() : last_line_of(step);
  for (const char* file : kLineFiles) {
    if (file != kLineFiles.back() || config_.has_eval_rows()) append(file, "");
    cut_after(file, last_line);
  }
  cut_after(kWarnings, last_line);
  replace_text(folder / "config.yaml", to_yaml(config_));
  fs::create_directory(folder / "logs");
  replace_text(folder / "logs/comparable_after", fmt::format("{}\n", comparable_after()));
  scratch_.emplace(link() / kScratch);
  if (is_new) note_use_of_checkpoints(config_, folder);
  if (branches_ && checkpoint_) {
    begin_branch(Checkpoint(*checkpoint_));
  } else if (is_new) {  // a kill may have come before a branch's first checkpoint
    for (const char* file : {"branch.json", kTrunkMetrics}) fs::remove(folder / file);
  }
  return earlier;
}

void RunFolder::begin_branch(const Checkpoint& trunk) {
  const int64_t step = trunk.position.step;
  const fs::path run = trunk.folder / "../..";
  replace_text(path() / kTrunkMetrics, lines_up_to(run / kTrunkMetrics, last_line_of(step)) +
                                           lines_up_to(run / "metrics.jsonl", last_line_of(step)));
  const nlohmann::json origin = {
      {"from", config_.from.string()}, {"checkpoint", trunk.folder.string()}, {"step", step}};
  replace_text(path() / "branch.json", origin.dump(2) + '\n');
  share_shards(trunk, saving_folder(step));
  commit(trunk.position, trunk.prefetched, trunk.user_state, trunk.shard_checksums);
}

fs::path RunFolder::log_file(const std::string& process) const {
  return path() / "logs" / (process + ".log");
}

void RunFolder::note_job(const std::string& job) const {
  replace_text(path() / "logs" / "job", job + "\n");
}

std::string RunFolder::noted_job(const Config& config) {
  std::string job;
  std::getline(std::ifstream(fs::path(config.output.value_or("")) / "logs" / "job"), job);
  return job;
}

void RunFolder::advertise(const std::string& address, const std::string& secret) const {
  replace_text(path() / "key", secret + "\n", kOwnerOnly);
  replace_text(path() / "address", address + "\n");
}

void RunFolder::append(const std::string& file, const std::string& lines) {
  constexpr size_t kMaxWaitingBytes = 1 << 30;
  std::ignore = path();  // which throws if the folder has gone
  const size_t waiting = (waiting_lines_[file] += lines).size();
  try {
    write_waiting_lines();
  } catch (const std::runtime_error&) {
    if (waiting > kMaxWaitingBytes) throw;
  }
}

void RunFolder::write_waiting_lines() {
  for (auto each = waiting_lines_.begin(); each != waiting_lines_.end();
       each = waiting_lines_.erase(each)) {
    append_text(path() / each->first, each->second);
  }
}

void RunFolder::note_warning(int64_t step, const std::string& kind, const std::string& text) {
  const nlohmann::ordered_json line = {{"step", step}, {"kind", kind}, {"text", text}};
  append(kWarnings, line.dump() + '\n');
}

void RunFolder::cut_after(const std::string& file, int64_t step) {
  write_waiting_lines();
  if (fs::exists(path() / file)) fs::resize_file(path() / file, size_up_to(path() / file, step));
}

fs::path RunFolder::checkpoint_folder(int64_t step) const {
  return path() / "checkpoints" / fmt::format("step_{}", step);
}

int64_t RunFolder::saved_step() const {
  const auto all = list_checkpoints(path() / "checkpoints");
  return all.empty() ? config_.first_step() : all.rbegin()->first;
}

fs::path RunFolder::saving_folder(int64_t step) const {
  // Each save has its own name: on NFS, another machine may still resolve a reused name to the
  // folder that was renamed.
  const std::string attempt = failed_saves_ > 0 ? fmt::format(".{}", failed_saves_) : "";
  return path() / kScratch / fmt::format("saving_{}{}", step, attempt);
}

void RunFolder::commit(const Position& position, std::vector<PrefetchedGroup> prefetched,
                       std::string user_state, std::vector<std::string> shard_checksums) {
  Checkpoint saved{saving_folder(position.step), config_, position, inputs_,
                   std::move(prefetched),        best_,   history_, std::move(shard_checksums),
                   std::move(user_state)};
  write_waiting_lines();
  write_folder(saved.settings(), settings_);
  seal(saved);
  for (const char* file : kLineFiles) {
    if (fs::exists(path() / file)) flush_to_disk(path() / file);
  }
  saved.folder = checkpoint_folder(position.step);
  fs::remove_all(saved.folder);  // of an earlier try, whose rename may not have reached the disk
  move_into_place(saving_folder(position.step), saved.folder);
  checkpoint_ = std::move(saved);
}

void RunFolder::save_for_trainer() const {
  if (!checkpoint_ || checkpoint_->position.step <= 0 ||
      list_trainer_checkpoints(path()).contains(checkpoint_->position.step))
    return;
  const TemporaryFolder scratch(path() / kScratch / "trainer");
  const fs::path written = scratch.path() / "model";
  write_model(*checkpoint_, written);
  link_into(written, *checkpoint_);
  const fs::path folder = trainer_checkpoint_of(checkpoint_->position, path());
  if (!fs::exists(folder)) {
    move_into_place(written, folder);
    return;
  }
  // A callback has put files there already. The checkpoint comes last, as it marks a whole folder.
  const fs::path last = checkpoint_->folder.filename();
  for (const fs::path& file : std::vector<fs::path>(fs::directory_iterator(written), {})) {
    if (file.filename() != last) move_into_place(file, folder / file.filename());
  }
  move_into_place(written / last, folder / last);
}

fs::path RunFolder::masters_folder() {
  return path() / kScratch / fmt::format("masters_{}", ++masters_folders_);
}

void RunFolder::write_model_of_masters(const fs::path& masters, const fs::path& folder) const {
  const Checkpoint checkpoint{.folder = masters, .config = config_, .inputs = inputs_};
  write_folder(checkpoint.settings(), settings_);
  write_model(checkpoint, folder);
}

void RunFolder::discard_save(int64_t step) {
  std::error_code ignored;
  fs::remove_all(saving_folder(step), ignored);
  ++failed_saves_;
}

void RunFolder::prune(int64_t valid_version) const {
  if (!config_.checkpoint.keep) return;
  const fs::path trash = path() / kScratch / "old";
  auto all = list_checkpoints(path() / "checkpoints");
  all.erase(0);
  for (const auto& best :
       {best_, checkpoint_ ? checkpoint_->best : best_, read_best(path() / "best")}) {
    if (best) all.erase(best->step);
  }
  std::erase_if(all, [](const auto& each) { return fs::exists(each.second / kUsedBy); });
  const auto trainers = list_trainer_checkpoints(path());
  for (auto old = all.begin(); std::ssize(all) > config_.checkpoint.keep &&
                               std::next(old) != all.end() &&
                               std::next(old)->first <= valid_version;) {
    if (trainers.contains(old->first)) {
      ++old;
      continue;
    }
    // Moved first, so that a kill leaves no partial checkpoint.
    fs::remove_all(trash);
    fs::create_directories(trash.parent_path());
    fs::rename(old->second, trash);
    fs::remove_all(trash);
    old = all.erase(old);
  }
}

std::vector<fs::path> RunFolder::set_aside_from(int64_t first_step) const {
  std::vector<fs::path> renamed;
  for (const auto& [step, folder] : list_trainer_checkpoints(path())) {
    if (step >= first_step)  // out of the sight of transformers
      fs::rename(folder, unused_name(path() / "checkpoints" / folder.filename()));
  }
  for (const auto& [step, folder] : list_checkpoints(path() / "checkpoints")) {
    if (step >= first_step) fs::rename(folder, renamed.emplace_back(unused_name(folder)));
  }
  return renamed;
}

void RunFolder::write_model(const Checkpoint& checkpoint, const fs::path& folder) const {
  std::optional<policy::ModelFiles> base;
  if (needs_base(checkpoint, {})) base = open_base(checkpoint, base_folder_);
  write_policy(checkpoint, folder, {}, base);
}

fs::path RunFolder::save_model() const {
  fs::path model = path() / "model";
  if (checkpoint_ && !fs::exists(model)) {
    const TemporaryFolder partial(path() / "model.partial");
    write_model(*checkpoint_, partial.path());
    move_into_place(partial.path(), model);
  }
  return model;
}

void RunFolder::save_best(int64_t valid_version) const {
  if (!config_.checkpoint.best || !checkpoint_ || !checkpoint_->best) return;
  const Best& best = *checkpoint_->best;
  const fs::path folder = path() / "best";
  const fs::path source = checkpoint_folder(best.step);
  if (best.step > valid_version || read_best(folder) == best || !fs::exists(source)) return;
  const TemporaryFolder scratch(path() / kScratch / "best");
  write_model(source == checkpoint_->folder ? *checkpoint_ : open_checkpoint(source),
              scratch.path() / "partial");
  write_json(scratch.path() / "partial/best.json", best);
  // The old one goes only once the new one is on the disk.
  move_into_place(scratch.path() / "partial", scratch.path() / "new");
  if (const auto old = read_best(folder)) {
    const bool is_beaten = old->metric == best.metric && old->step > comparable_after();
    fs::rename(folder, is_beaten ? scratch.path() / "old" : unused_name(folder));
  }
  fs::rename(scratch.path() / "new", folder);
  flush_to_disk(path());
}

}  // namespace cohort::run
