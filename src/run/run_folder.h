#pragma once

#include <filesystem>
#include <functional>
#include <nlohmann/json.hpp>
#include <optional>
#include <span>
#include <string>

#include "run/config.h"

namespace cohort::run {

/// The files of one run. While this object lives, no other run can take the folder.
class RunFolder {
 public:
  /// Changes nothing yet. Throws std::invalid_argument if the folder holds anything, unless that
  /// is an earlier run and `fresh` allows setting it aside.
  RunFolder(const Config& config, bool fresh);
  RunFolder(const RunFolder&) = delete;
  RunFolder& operator=(const RunFolder&) = delete;
  ~RunFolder();

  /// Makes the folder and its config.yaml. Returns where an earlier run went, if there was one.
  std::optional<std::filesystem::path> create(const Config& config);

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] std::filesystem::path log_file(const std::string& process) const;

  /// Appends whole lines, with one write.
  void append(const std::string& file, std::span<const nlohmann::ordered_json> lines) const;

  /// Has `write` fill a folder, which becomes model/ when it is whole.
  std::filesystem::path save_model(
      const std::function<void(const std::filesystem::path&)>& write) const;

 private:
  void lock();
  [[nodiscard]] bool is_empty() const;

  std::filesystem::path path_;
  bool fresh_;
  int lock_ = -1;
};

}  // namespace cohort::run
