#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "run/config.h"
#include "run/step.h"

namespace cohort::run {

/// Digests of what a run reads, by which a resume knows them again wherever they lie.
struct Inputs {
  std::string model;     // the base's weights
  std::string revision;  // its commit on the hub, which a resume fetches again
  std::string adapter;   // empty without one
  std::string settings;  // config.json, the EOS ids, LoRA's scale and the tokenizer
  std::string data;
  std::vector<std::string> rewards;
};

/// What a resume needs besides the ranks' shards. docs/file-formats.md describes the files.
struct Checkpoint {
  std::filesystem::path folder;
  Config config;
  Position position;
  Inputs inputs;
  std::vector<comm::Group> ahead;  // sampled, but not yet trained on

  /// The model's own files, all but its weights.
  [[nodiscard]] std::filesystem::path settings() const { return folder / "settings"; }
};

/// Completes a folder that holds the shards and the settings, with a manifest of checksums.
/// The shards' are those that the ranks took as they wrote.
void seal(const Checkpoint& checkpoint, const std::vector<std::string>& shard_checksums);

/// Checks every byte. Throws std::invalid_argument, naming the file, if any is damaged or missing.
Checkpoint open_checkpoint(const std::filesystem::path& folder);

/// The finished checkpoints in a run's checkpoints/, by step.
std::map<int64_t, std::filesystem::path> list_checkpoints(const std::filesystem::path& folder);

}  // namespace cohort::run
