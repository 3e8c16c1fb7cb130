#include "run/store/checkpoint.h"

#include <fmt/format.h>
#include <charconv>
#include <fstream>

#include "base/checksum.h"
#include "base/errors.h"
#include "base/files.h"
#include "base/json_file.h"
#include "learner/state_files.h"
#include "run/store/migration.h"
#include "run/store/prefetched.h"

namespace cohort::learner {
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(LossScaler, scale, hysteresis, clean_steps)
}  // namespace cohort::learner

namespace cohort::comm {
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(TextDigests, tokenizer, train, eval, reward_models,
                                                reward_code, other_code, warmup)
}  // namespace cohort::comm

namespace cohort::run {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Position, step, cursor, groups, tokens, updates,
                                                skipped_updates, skipped_in_a_row, scaler,
                                                schedule_offset, earlier_groups)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Inputs, model, revision, adapter, settings, data,
                                                rewards, passes_window, teacher, whole_model,
                                                generation, whole_teacher, text)

namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr int kFormatVersion = 1;
constexpr const char* kUserStateFile = "user_state.json";

std::string own_checksum(json manifest) {
  manifest.erase("checksum");
  return fmt::format("{:016x}", hash_of(manifest.dump()));
}

[[noreturn]] void refuse_damaged(const fs::path& file, const fs::path& folder) {
  throw BadInput(
      fmt::format("{} is damaged or missing. Restore it, or move {} away to go back to an earlier "
                  "checkpoint, or to the start if there is none.",
                  file.string(), folder.filename().string()));
}

json read_manifest(const fs::path& folder) {
  const fs::path file = folder / "manifest.json";
  json manifest;
  try {
    manifest = read_json_object(file);
  } catch (const BadInput&) {
    refuse_damaged(file, folder);
  }
  if (const json& version = manifest["format_version"];
      version.is_number() && version > kFormatVersion) {
    throw BadInput(
        fmt::format("{} has format version {}, but this cohort reads up to {}. Use a newer one.",
                    file.string(), version.dump(), kFormatVersion));
  }
  if (manifest["checksum"] != own_checksum(manifest)) refuse_damaged(file, folder);
  return manifest;
}

}  // namespace

void seal(const Checkpoint& checkpoint) {
  json checksums;
  for (int64_t shard = 0; shard < std::ssize(checkpoint.shard_checksums); ++shard) {
    const fs::path file = learner::shard_file(checkpoint.folder, shard);
    checksums[file.filename().string()] = checkpoint.shard_checksums[shard];
    if (!fs::exists(file)) {
      throw std::runtime_error(fmt::format(
          "rank-{} wrote {}, but the first machine does not see it. Unless it has just been "
          "deleted, put the output on shared storage.",
          shard, file.string()));
    }
  }
  write_prefetched(checkpoint.folder, checkpoint.prefetched);
  if (!checkpoint.user_state.empty())
    append_text(checkpoint.folder / kUserStateFile, checkpoint.user_state);
  append_text(checkpoint.folder / "config.yaml", to_yaml(checkpoint.config));
  for (const auto& entry : fs::recursive_directory_iterator(checkpoint.folder)) {
    const std::string name = entry.path().lexically_relative(checkpoint.folder);
    if (entry.is_regular_file() && !checksums.contains(name)) checksums[name] = checksum_of(entry);
  }
  json manifest = {{"format_version", kFormatVersion}, {"position", checkpoint.position},
                   {"inputs", checkpoint.inputs},      {"best", checkpoint.best},
                   {"history", checkpoint.history},    {"files", checksums}};
  manifest["checksum"] = own_checksum(manifest);
  write_json(checkpoint.folder / "manifest.json", manifest);
}

Checkpoint open_checkpoint(const fs::path& folder) {
  const json manifest = read_manifest(folder);
  for (const auto& [name, checksum] : manifest.at("files").items()) {
    if (checksum != checksum_of(folder / name)) refuse_damaged(folder / name, folder);
  }
  Checkpoint checkpoint{folder, load_stored_config(folder), manifest.at("position"),
                        manifest.at("inputs")};
  checkpoint.best = manifest.value("best", json()).get<std::optional<Best>>();
  checkpoint.history = manifest.value("history", json());
  for (int64_t shard = 0;; ++shard) {
    const auto found = manifest.at("files").find(learner::shard_file("", shard).string());
    if (found == manifest.at("files").end()) break;
    checkpoint.shard_checksums.push_back(*found);
  }
  if (manifest.at("files").contains(kUserStateFile))
    std::getline(std::ifstream(folder / kUserStateFile), checkpoint.user_state);
  if (manifest.at("files").contains(kPrefetchedFile))
    checkpoint.prefetched = read_prefetched(folder);
  return checkpoint;
}

std::map<int64_t, fs::path> list_checkpoints(const fs::path& folder) {
  std::map<int64_t, fs::path> found;
  if (!fs::is_directory(folder)) return found;
  for (const auto& entry : fs::directory_iterator(folder)) {
    const std::string name = entry.path().filename();
    int64_t step = 0;
    std::from_chars(name.data() + name.find('_') + 1, name.data() + name.size(), step);
    if (name == fmt::format("step_{}", step)) found[step] = entry;
  }
  return found;
}

std::optional<Best> read_best(const fs::path& folder) {
  if (!fs::exists(folder / "best.json")) return {};
  try {
    return read_json_object(folder / "best.json").get<Best>();
  } catch (const json::exception&) {
    return {};  // it is a user's own file
  }
}

fs::path find_checkpoint(const fs::path& source) {
  if (const auto best = read_best(source)) {
    fs::path folder =
        fs::weakly_canonical(source / "../checkpoints") / fmt::format("step_{}", best->step);
    if (fs::exists(folder) && read_manifest(folder).value("best", json()) == json(*best))
      return folder;
    throw BadInput(
        fmt::format("{} is only a model, as its checkpoint {} is gone. Give it as model.path, or "
                    "use it as it is.",
                    source.string(), folder.string()));
  }
  const auto of_run = list_checkpoints(source / "checkpoints");
  if (!of_run.empty()) return of_run.rbegin()->second;
  const auto inside = list_checkpoints(source);  // of a trainer's checkpoint-N
  if (!inside.empty() && fs::exists(source / "generation_config.json"))
    return inside.begin()->second;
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

}  // namespace cohort::run
