#include "run/store/branch.h"

#include <fmt/format.h>
#include <algorithm>

#include "base/errors.h"
#include "base/json_file.h"
#include "learner/state_files.h"
#include "run/store/resume.h"

namespace cohort::run {

namespace fs = std::filesystem;

Checkpoint open_trunk(const Config& config) {
  Checkpoint trunk = open_checkpoint(find_checkpoint(config.from));
  bool keeps_prefetched = true;
  for (const SettingChange& change : changed_settings(trunk.config, config)) {
    const auto is_in = [&](std::initializer_list<std::string_view> sections) {
      return std::ranges::any_of(sections, [&](auto name) { return change.key.starts_with(name); });
    };
    if (is_in({"seed", "updates", "model.", "data.", "precision."})) {
      throw BadInput(fmt::format(
          "{}, which a branch cannot change. Restore it, or give the checkpoint as model.path, to "
          "start from its weights alone.",
          change.text(trunk.folder)));
    }
    if (config.epochs && change.key == "rollout.prompts_per_step") {
      throw BadInput(
          fmt::format("{}, so epochs cannot count the branch's steps. Set steps in its place.",
                      change.text(trunk.folder)));
    }
    // Groups that were sampled ahead are sampled again, unless they would come out the same.
    const bool are_scored = config.episodes.is_on();
    if (is_in({"rollout."}) || (are_scored && is_in({"rewards"}))) keeps_prefetched = false;
  }
  if (!keeps_prefetched) trunk.prefetched.clear();
  if (Position& position = trunk.position; !config.updates) {
    const int64_t before = trunk.config.learner.grpo.updates_per_step();
    const int64_t after = config.learner.grpo.updates_per_step();
    position.schedule_offset =
        ((position.updates + position.schedule_offset) * after / before) - position.updates;
  }
  // The branch has no earlier checkpoint than this one.
  if (trunk.best && trunk.best->step != trunk.position.step) trunk.best.reset();
  return trunk;
}

void share_shards(const Checkpoint& trunk, const fs::path& folder) {
  fs::create_directories(folder);
  for (int64_t shard = 0; shard < std::ssize(trunk.shard_checksums); ++shard) {
    const fs::path from = learner::shard_file(trunk.folder, shard);
    std::error_code error;
    fs::create_hard_link(from, learner::shard_file(folder, shard), error);
    if (error) fs::copy_file(from, learner::shard_file(folder, shard));
  }
}

void refuse_other_trunk(const Config& config, const fs::path& folder) {
  const fs::path file = folder / "branch.json";
  if (fs::exists(file) && read_json_object(file)["from"] == config.from.string()) return;
  throw BadInput(fmt::format(
      "{} holds a run that did not begin with --from {}. A branch is a new run, so choose another "
      "output. To resume the run that is there, leave --from out.",
      folder.string(), config.from.string()));
}

}  // namespace cohort::run
