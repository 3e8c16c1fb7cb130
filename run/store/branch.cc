#include "run/store/branch.h"

#include <fmt/format.h>
#include <algorithm>

#include "base/errors.h"
#include "base/json_file.h"
#include "learner/state_files.h"
#include "run/store/resume.h"

namespace cohort::run {

namespace fs = std::filesystem;

namespace {

bool holds_scores(const Checkpoint& checkpoint) {
  return std::ranges::any_of(checkpoint.prefetched,
                             [](const PrefetchedGroup& group) { return group.scored.has_value(); });
}

/// Of episodes' images, which include what the trunk's teacher made of them.
bool holds_features(const Checkpoint& checkpoint) {
  const auto has_images = [](const comm::Completion& each) { return !each.images.empty(); };
  return std::ranges::any_of(checkpoint.prefetched, [&](const PrefetchedGroup& group) {
    return std::ranges::any_of(group.completions, has_images);
  });
}

void forget_state(Checkpoint& trunk, const char* owner) {
  if (trunk.user_state.empty()) return;
  auto state = nlohmann::ordered_json::parse(trunk.user_state);
  state.erase(owner);
  trunk.user_state = state.dump();
}

/// A reward that has been replaced, or has other arguments, must not get the trunk's state.
void forget_changed_rewards(Checkpoint& trunk, const Config& config) {
  if (trunk.user_state.empty()) return;
  auto state = nlohmann::ordered_json::parse(trunk.user_state);
  const Config before = comparable(trunk.config);
  const Config after = comparable(config);
  for (const RewardConfig& reward : before.rewards) {
    const comm::RewardSource& was = reward.source;
    const auto is_same = [&](const RewardConfig& now) {
      return now.source.function == was.function && now.source.kwargs == was.kwargs &&
             now.source.name == was.name;
    };
    if (std::ranges::none_of(after.rewards, is_same))
      state["rewards"].erase(was.name.value_or(was.function.substr(was.function.rfind(':') + 1)));
  }
  trunk.user_state = state.dump();
}

}  // namespace

Checkpoint open_trunk(const Config& config) {
  Checkpoint trunk = open_checkpoint(find_checkpoint(config.from));
  bool keeps_prefetched = true;
  for (const SettingChange& change : changed_settings(trunk.config, config)) {
    const auto is_in = [&](std::initializer_list<std::string_view> sections) {
      return std::ranges::any_of(sections, [&](auto name) { return change.key.starts_with(name); });
    };
    if (is_in({"seed", "updates", "model.", "warmup.", "precision."})) {
      throw BadInput(fmt::format(
          "{}, which a branch cannot change. Restore it, or give the checkpoint as model.path, to "
          "start from its weights alone.",
          change.text(trunk.folder)));
    }
    if (config.epochs && trunk.position.step > 0 && change.key == "rollout.prompts_per_step") {
      throw BadInput(
          fmt::format("{}, so epochs cannot count the branch's steps. Set steps in its place.",
                      change.text(trunk.folder)));
    }
    // Groups that were sampled ahead are sampled again, unless they would come out the same.
    if (is_in({"rollout."}) || (holds_scores(trunk) && is_in({"rewards"})))
      keeps_prefetched = false;
    if (is_in({"rollout.environment"})) forget_state(trunk, "environments");
  }
  forget_changed_rewards(trunk, config);
  if (!keeps_prefetched) trunk.prefetched.clear();
  if (Position& position = trunk.position; !config.updates && position.step > 0) {
    const int64_t before = trunk.config.learner.grpo.updates_per_step();
    const int64_t after = config.learner.grpo.updates_per_step();
    position.schedule_offset =
        ((position.updates + position.schedule_offset) * after / before) - position.updates;
  }
  // The branch has no earlier checkpoint than this one.
  if (trunk.best && trunk.best->step != trunk.position.step) trunk.best.reset();
  return trunk;
}

bool fit_to_inputs(Checkpoint& trunk, const Config& config, const Inputs& inputs) {
  if (holds_scores(trunk) && have_rewards_changed(trunk, inputs)) trunk.prefetched.clear();
  if (holds_features(trunk) && trunk.inputs.whole_teacher != inputs.whole_teacher)
    trunk.prefetched.clear();
  const auto is_of_data = [](const SettingChange& change) {
    return change.key.starts_with("data.");
  };
  const bool has_other_data =
      (have_rows_changed(trunk, inputs) && !config.counts_rows_as_trl()) ||
      std::ranges::any_of(changed_settings(trunk.config, config), is_of_data);
  if (!has_other_data || trunk.position.step <= 0) return false;
  if (config.epochs)
    throw BadInput(
        "The branch has other data than its trunk, so epochs cannot count its steps. Set steps in "
        "its place.");
  trunk.position.cursor = 0;
  trunk.position.earlier_groups = trunk.position.groups;
  trunk.prefetched.clear();
  forget_state(trunk, "curriculum");
  return true;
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
