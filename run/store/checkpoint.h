#pragma once

#include <filesystem>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <vector>

#include "run/config/config.h"
#include "run/config/step.h"

namespace cohort::run {

/// Digests of what a run reads, by which a resume recognizes its inputs even if they have moved.
struct Inputs {
  std::string model;     // the fingerprint of the base model's weights
  std::string revision;  // its commit on the hub, which a resume fetches again
  std::string adapter;   // empty without one
  std::string settings;  // config.json, the EOS ids, LoRA's scale and the tokenizer
  std::string data;
  std::vector<std::string> rewards;
  bool passes_window = false;  // sequences may be longer than the model's sliding window
  std::string teacher;         // its fingerprint, or empty without one

  // The digests above may sample what they stand for. These cover all of it.
  std::string whole_model;    // the base's weights
  std::string generation;     // the tokens that end a completion, and those that are suppressed
  std::string whole_teacher;  // its weights and settings
  comm::TextDigests text;
};

/// The step at which the metric that `checkpoint.best` names has been best so far.
struct Best {
  std::string metric;
  int64_t step = 0;
  double value = 0;

  bool operator==(const Best&) const = default;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Best, metric, step, value)

/// What a resume needs besides the ranks' shards. docs/file-formats.md describes the files.
struct Checkpoint {
  std::filesystem::path folder;
  Config config;
  Position position;
  Inputs inputs;
  std::vector<PrefetchedGroup> prefetched;  // sampled, but not yet trained on
  std::optional<Best> best;
  nlohmann::json history;  // of RunFolder
  std::vector<std::string> shard_checksums;
  std::string user_state;  // JSON, of the curriculum, the rewards and the environments; or empty

  /// The model's own files, all but its weights.
  [[nodiscard]] std::filesystem::path settings() const { return folder / "settings"; }
};

/// Completes a checkpoint whose folder already holds the shards and settings/. It adds config.yaml
/// and the prefetched groups, and last manifest.json, which holds the position, the inputs, a
/// checksum of every other file and a checksum of itself. So any later damage can be detected. The
/// ranks computed `shard_checksums` as they wrote, so the shards are not read again.
void seal(const Checkpoint& checkpoint);

/// Reads a checkpoint and verifies every checksum. Throws BadInput, naming the file, if any file is
/// damaged or missing.
Checkpoint open_checkpoint(const std::filesystem::path& folder);

/// The finished checkpoints in a run's checkpoints/, by step.
std::map<int64_t, std::filesystem::path> list_checkpoints(const std::filesystem::path& folder);

/// The Best whose model is in `folder`, if that is a run's best/.
std::optional<Best> read_best(const std::filesystem::path& folder);

/// The checkpoint that a user means by `source`: itself, a run's newest, or that of a run's best/.
/// Throws BadInput if there is none.
std::filesystem::path find_checkpoint(const std::filesystem::path& source);

}  // namespace cohort::run
