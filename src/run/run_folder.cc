#include "run/run_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <fmt/format.h>
#include <algorithm>
#include <fstream>

#include "run/export.h"
#include "run/resume.h"

namespace cohort::run {
namespace {

namespace fs = std::filesystem;

constexpr std::array kLineFiles = {"metrics.jsonl", "samples.jsonl", "eval_samples.jsonl"};

bool is_inside(const fs::path& path, const fs::path& folder) {
  const fs::path resolved = fs::weakly_canonical(path);
  return std::ranges::mismatch(folder, resolved).in1 == folder.end();
}

void refuse_inputs_inside(const Config& config, const fs::path& folder) {
  std::vector<std::string> inputs = {config.model_path, config.data.map.value_or(""),
                                     config.data.chat_template.value_or("")};
  for (const auto* sources : {&config.data.train, &config.data.eval}) {
    for (const comm::DataSource& source : *sources) inputs.push_back(source.path);
  }
  for (const RewardConfig& reward : config.rewards) inputs.push_back(reward.source.function);
  for (const std::string& input : inputs) {
    if (input.starts_with('/') && is_inside(input, folder)) {
      throw std::invalid_argument(
          fmt::format("The run needs {}, which would move with the earlier run in that folder. "
                      "Choose another output.",
                      input));
    }
  }
}

/// A run that was killed before it had its config.yaml leaves nothing of worth.
bool is_unused(const fs::path& folder) {
  const auto is_debris = [](const fs::directory_entry& entry) {
    const fs::path name = entry.path().filename();
    return name == "config.yaml.partial" || (name == "metrics.jsonl" && fs::is_empty(entry));
  };
  return fs::is_directory(folder) && std::ranges::all_of(fs::directory_iterator(folder), is_debris);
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

}  // namespace

RunFolder::Lock::Lock(const fs::path& folder)
    : descriptor_(::open(folder.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  // Some network file systems have no locks, which is no reason to refuse them.
  if (flock(descriptor_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    close(descriptor_);
    throw std::invalid_argument(fmt::format(
        "Another run is using {}. Wait for it, or choose another output.", folder.string()));
  }
}

RunFolder::Lock::~Lock() { close(descriptor_); }

RunFolder::RunFolder(const Config& config, bool fresh)
    : config_(config),
      path_(fs::weakly_canonical(config.output.value_or(""))),
      rounding_(config.learner.rounding_or_default()) {
  if (!fs::exists(path_)) return;
  lock_.emplace(path_);
  if (is_unused(path_)) return;
  if (!fs::exists(path_ / "config.yaml") || !fs::exists(path_ / "metrics.jsonl")) {
    throw std::invalid_argument(fmt::format(
        "output is {}, which holds something other than a run. Choose a new or an empty folder.",
        path_.string()));
  }
  if (!fresh) prepare_resume();
  if (!resumes_) refuse_inputs_inside(config, path_);
}

void RunFolder::prepare_resume() {
  const auto all = list_checkpoints(path_ / "checkpoints");
  if (!all.empty()) checkpoint_ = open_checkpoint(all.rbegin()->second);
  // A run that failed before its first step has nothing to keep, so its config may be mended. One
  // with steps but no checkpoint starts again, and is set aside.
  const fs::path metrics = path_ / "metrics.jsonl";
  const bool has_steps = checkpoint_ || size_up_to(metrics, 0) < fs::file_size(metrics);
  resumes_ = checkpoint_ || !has_steps;
  if (has_steps) {
    const Config stored = checkpoint_ ? checkpoint_->config : load_stored_config(path_);
    refuse_changed_settings(stored, config_, path_);
    rounding_ = stored.learner.rounding_or_default();
  }
  if (!checkpoint_ && fs::exists(path_ / "model")) {
    throw std::invalid_argument(
        fmt::format("{} holds a finished run without checkpoints. Add --fresh to set it aside, or "
                    "choose another output.",
                    path_.string()));
  }
  if (!config_.epochs) refuse_fewer_steps();
}

void RunFolder::refuse_fewer_steps() const {
  if (checkpoint_ && checkpoint_->position.step > config_.steps) {
    throw std::invalid_argument(
        fmt::format("steps is {}, but the run in {} has taken {}. Raise it, or add --fresh.",
                    config_.steps, path_.string(), checkpoint_->position.step));
  }
}

std::optional<fs::path> RunFolder::create() {
  std::optional<fs::path> earlier;
  try {
    if (lock_ && !is_unused(path_)) fs::rename(path_, earlier.emplace(unused_name(path_)));
    fs::create_directories(path_);
  } catch (const fs::filesystem_error& error) {
    throw std::invalid_argument(
        fmt::format("Could not make the output {} ({}).", path_.string(), error.code().message()));
  }
  lock_.emplace(path_);
  if (!is_unused(path_)) {
    throw std::invalid_argument(fmt::format("Another run has taken {}.", path_.string()));
  }
  append_text(path_ / "metrics.jsonl", "");
  return earlier;
}

std::optional<fs::path> RunFolder::open() {
  refuse_fewer_steps();  // which epochs decide only now
  std::optional<fs::path> earlier = resumes_ ? std::nullopt : create();
  const int64_t step = checkpoint_ ? checkpoint_->position.step : 0;
  // First of all, since what a kill left may have filled the disk.
  fs::remove_all(scratch_folder());
  fs::remove_all(path_ / "model.partial");
  // model/ exists only while the run is finished, so it is never that of another step.
  const fs::path metrics = path_ / "metrics.jsonl";
  const bool is_finished =
      step == config_.steps && size_up_to(metrics, step) == fs::file_size(metrics);
  if (!is_finished && fs::exists(path_ / "model")) {
    fs::rename(path_ / "model", unused_name(path_ / "model"));
  }
  fs::remove(path_ / "address");
  replace_text(path_ / "config.yaml", to_yaml(config_));
  for (const char* file : kLineFiles) {
    if (file != kLineFiles.back() || !config_.data.eval.empty()) append_text(path_ / file, "");
    if (fs::exists(path_ / file))
      fs::resize_file(path_ / file, step == 0 ? 0 : size_up_to(path_ / file, step));
  }
  fs::create_directory(path_ / "logs");
  scratch_.emplace(scratch_folder());
  fs::create_directory(settings_folder());
  return earlier;
}

fs::path RunFolder::log_file(const std::string& process) const {
  return path_ / "logs" / (process + ".log");
}

void RunFolder::note_job(const std::string& job) const {
  replace_text(path_ / "logs" / "job", job + "\n");
}

std::string RunFolder::noted_job(const Config& config) {
  std::string job;
  std::getline(std::ifstream(fs::path(config.output.value_or("")) / "logs" / "job"), job);
  return job;
}

void RunFolder::advertise(const comm::Door& door) const {
  replace_text(path_ / "key", door.key.secret() + "\n", kOwnerOnly);
  replace_text(path_ / "address", door.place.text() + "\n");
}

fs::path RunFolder::scratch_folder() const { return path_ / "checkpoints" / ".partial"; }
fs::path RunFolder::settings_folder() const { return scratch_folder() / "settings"; }
fs::path RunFolder::saving_folder(int64_t step) const {
  // No name serves twice: on NFS, another machine may still take it for the folder that was
  // renamed.
  return scratch_folder() / fmt::format("saving_{}", step);
}

void RunFolder::append(const std::string& file,
                       std::span<const nlohmann::ordered_json> lines) const {
  std::string text;
  for (const auto& line : lines) text += line.dump() + '\n';
  append_text(path_ / file, text);
}

void RunFolder::commit(const Position& position, const Inputs& inputs,
                       std::vector<comm::Group> ahead) {
  Checkpoint saved{saving_folder(position.step), config_, position, inputs, std::move(ahead)};
  fs::copy(settings_folder(), saved.settings(), fs::copy_options::recursive);
  seal(saved);
  for (const char* file : kLineFiles) {
    if (fs::exists(path_ / file)) sync(path_ / file);
  }
  saved.folder = path_ / "checkpoints" / fmt::format("step_{}", position.step);
  move_into_place(saving_folder(position.step), saved.folder);
  checkpoint_ = std::move(saved);

  auto all = list_checkpoints(path_ / "checkpoints");
  for (; std::ssize(all) > config_.checkpoint.keep.value_or(std::ssize(all));
       all.erase(all.begin())) {
    // Moved first, so that a kill leaves no half of one.
    fs::rename(all.begin()->second, scratch_folder() / "old");
    fs::remove_all(scratch_folder() / "old");
  }
}

fs::path RunFolder::save_model() const {
  fs::path model = path_ / "model";
  if (checkpoint_ && !fs::exists(model)) {
    const Scratch partial(path_ / "model.partial");
    write_policy(*checkpoint_, partial.path());
    move_into_place(partial.path(), model);
  }
  return model;
}

}  // namespace cohort::run
