#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "run/config/config.h"
#include "run/config/step.h"

namespace cohort::run {

/// Digests of what a run reads, by which a resume recognizes its inputs even if they have moved.
struct Inputs {
  std::string model;     // the base model's weights
  std::string revision;  // its commit on the hub, which a resume fetches again
  std::string adapter;   // empty without one
  std::string settings;  // config.json, the EOS ids, LoRA's scale and the tokenizer
  std::string data;
  std::vector<std::string> rewards;
  bool passes_window = false;  // sequences may be longer than the model's sliding window
  std::string teacher;         // its weights, or empty without one
};

/// What a resume needs besides the ranks' shards. docs/file-formats.md describes the files.
struct Checkpoint {
  std::filesystem::path folder;
  Config config;
  Position position;
  Inputs inputs;
  std::vector<PrefetchedGroup> prefetched;  // sampled, but not yet trained on

  /// The model's own files, all but its weights.
  [[nodiscard]] std::filesystem::path settings() const { return folder / "settings"; }
};

/// Completes a checkpoint whose folder already holds the shards and settings/. It adds config.yaml
/// and the prefetched groups, and last manifest.json, which holds the position, the inputs, a
/// checksum of every other file and a checksum of itself. So any later damage can be detected. The
/// ranks computed `shard_checksums` as they wrote, so the shards are not read again.
void seal(const Checkpoint& checkpoint, const std::vector<std::string>& shard_checksums);

/// Reads a checkpoint and verifies every checksum. Throws BadInput, naming the file, if any file is
/// damaged or missing.
Checkpoint open_checkpoint(const std::filesystem::path& folder);

/// The finished checkpoints in a run's checkpoints/, by step.
std::map<int64_t, std::filesystem::path> list_checkpoints(const std::filesystem::path& folder);

}  // namespace cohort::run
