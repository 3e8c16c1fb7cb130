#include "run/run_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <format>
#include <fstream>

namespace cohort::run {
namespace {

namespace fs = std::filesystem;

void append_text(const fs::path& file, const std::string& text) {
  std::ofstream stream(file, std::ios::app | std::ios::binary);
  if (!stream.write(text.data(), std::ssize(text)).flush()) {
    throw std::runtime_error(std::format("Could not write {}. Is the disk full?", file.string()));
  }
}

bool is_inside(const fs::path& path, const fs::path& folder) {
  const fs::path resolved = fs::weakly_canonical(path);
  return std::ranges::mismatch(folder, resolved).in1 == folder.end();
}

void refuse_inputs_inside(const Config& config, const fs::path& folder) {
  std::vector<std::string> inputs = config.data.train;
  inputs.push_back(config.model_path);
  for (const RewardConfig& reward : config.rewards) inputs.push_back(reward.source.function);
  for (const std::string& input : inputs) {
    if (input.starts_with('/') && is_inside(input, folder)) {
      throw std::invalid_argument(std::format(
          "The run needs {}, which --fresh would move with its folder. Choose another output.",
          input));
    }
  }
}

}  // namespace

RunFolder::RunFolder(const Config& config, bool fresh)
    : path_(fs::weakly_canonical(config.output.value_or(""))), fresh_(fresh) {
  if (!fs::exists(path_)) return;
  lock();
  if (is_empty()) return;
  if (!fs::exists(path_ / "config.yaml") || !fs::exists(path_ / "metrics.jsonl")) {
    throw std::invalid_argument(std::format(
        "output is {}, which holds something other than a run. Choose a new or an empty folder.",
        path_.string()));
  }
  if (!fresh_) {
    throw std::invalid_argument(std::format(
        "{} holds an earlier run. Add --fresh to set it aside, or choose another output.",
        path_.string()));
  }
  refuse_inputs_inside(config, path_);
}

RunFolder::~RunFolder() { close(lock_); }

bool RunFolder::is_empty() const { return fs::is_directory(path_) && fs::is_empty(path_); }

void RunFolder::lock() {
  close(lock_);
  lock_ = open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  // Some network file systems have no locks, which is no reason to refuse them.
  if (flock(lock_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    throw std::invalid_argument(std::format(
        "Another run is using {}. Wait for it, or choose another output.", path_.string()));
  }
}

std::optional<fs::path> RunFolder::create(const Config& config) {
  std::optional<fs::path> earlier;
  try {
    if (lock_ >= 0 && !is_empty()) {
      for (int count = 1; !earlier || fs::exists(*earlier); ++count) {
        earlier = std::format("{}.old-{}", path_.string(), count);
      }
      fs::rename(path_, *earlier);
    }
    fs::create_directories(path_);
    lock();
    if (!is_empty()) {
      throw std::invalid_argument(std::format("Another run has taken {}.", path_.string()));
    }
    fs::create_directory(path_ / "logs");
  } catch (const fs::filesystem_error& error) {
    throw std::invalid_argument(
        std::format("Could not make the output {} ({}).", path_.string(), error.code().message()));
  }
  append_text(path_ / "config.yaml", to_yaml(config));
  append_text(path_ / "metrics.jsonl", "");
  append_text(path_ / "samples.jsonl", "");
  return earlier;
}

fs::path RunFolder::log_file(const std::string& process) const {
  return path_ / "logs" / (process + ".log");
}

void RunFolder::append(const std::string& file,
                       std::span<const nlohmann::ordered_json> lines) const {
  std::string text;
  for (const auto& line : lines) text += line.dump() + '\n';
  append_text(path_ / file, text);
}

fs::path RunFolder::save_model(const std::function<void(const fs::path&)>& write) const {
  const fs::path partial = path_ / "model.partial";
  write(partial);
  fs::rename(partial, path_ / "model");
  return path_ / "model";
}

}  // namespace cohort::run
