#include "run/start_up.h"

#include <fmt/format.h>
#include <set>

#include "policy/checksum.h"
#include "policy/json_file.h"
#include "run/peer_names.h"

namespace cohort::run {
namespace {

namespace fs = std::filesystem;

/// Sets the longest prompt, so that no sequence leaves what the decoder computes exactly.
void limit_prompts(comm::Prepare& request, const Config& config, const policy::ModelConfig& model) {
  const int64_t completion = config.rollout.max_completion_length;
  const int64_t room = model.context_length() - completion;
  const std::string context =
      fmt::format("the model's {} of {} tokens",
                  model.sliding_window ? "sliding window" : "context", model.context_length());
  const std::optional<int64_t> asked = config.data.max_prompt_tokens;
  if (room < 1) {
    throw std::invalid_argument(
        fmt::format("rollout.max_completion_length is {}, which leaves no room for a prompt in {}.",
                    completion, context));
  }
  if (asked > room) {
    throw std::invalid_argument(fmt::format(
        "data.max_prompt_tokens and rollout.max_completion_length add up to {}, which is over {}.",
        asked.value_or(0) + completion, context));
  }
  request.data.max_prompt_tokens = asked.value_or(room);
  request.prompt_limit =
      asked ? "data.max_prompt_tokens" : "what rollout.max_completion_length leaves of " + context;
}

Inputs inputs_of(const Task& task) {
  const comm::ModelFound& source = task.source;
  const nlohmann::json settings = {nlohmann::json::parse(task.settings), task.model.eos_ids,
                                   task.model.lora.alpha, task.text.tokenizer_digest};
  return {policy::ModelFiles(source.folder).fingerprint(),
          source.revision,
          source.adapter ? policy::checksum_of(fs::path(*source.adapter) / policy::kAdapterWeights)
                         : "",
          fmt::format("{:016x}", policy::hash_of(settings.dump())),
          task.text.data_digest,
          task.text.reward_digests};
}

}  // namespace

Task prepare(Peers& peers, const Config& config, const std::optional<Checkpoint>& checkpoint) {
  const auto find_model = [&](bool weights) {
    const comm::FindModel request{config.model_path, weights,
                                  checkpoint ? checkpoint->inputs.revision : ""};
    return peers.ask<comm::ModelFound>(kTextWorker, request);
  };
  comm::Prepare request{
      .data = config.data,
      .rewards = {.workers = config.reward_workers, .python = config.reward_python},
      .schedule = {config.seed, config.steps, config.epochs, config.rollout.prompts_per_step,
                   config.rollout.max_completion_length}};
  if (config.learner.is_frozen) request.data.train.clear();
  request.model = find_model(false);
  for (const RewardConfig& reward : config.rewards)
    request.rewards.sources.push_back(reward.source);
  const policy::ModelConfig model = policy::read_model_config(request.model.folder);
  request.embedding_rows = model.vocab_size;
  limit_prompts(request, config, model);
  Task task;  // GCC 15 frees the wrong memory when a call inside its braces throws
  task.text = peers.ask<comm::Prepared>(kTextWorker, request);
  if (const auto& judge = config.eval.pass_reward;
      judge && std::ranges::count(task.text.reward_names, *judge) == 0) {
    throw std::invalid_argument(fmt::format("eval.pass_reward is {}, but the rewards are named {}.",
                                            *judge, nlohmann::json(task.text.reward_names).dump()));
  }

  task.source = find_model(true);
  const auto& adapter = task.source.adapter;
  task.model = policy::ModelFiles(task.source.folder, {adapter, config.lora}).config();
  if (config.lora.rank > 0 && config.lora != task.model.lora) {
    throw std::invalid_argument(fmt::format(
        "model.lora differs from the rank, alpha or targets of the adapter in {}. Leave it out, to "
        "use the adapter's.",
        config.model_path));
  }
  task.settings = policy::read_json_object(fs::path(task.source.folder) / "config.json").dump();
  task.inputs = inputs_of(task);
  return task;
}

comm::Enlist enlistment(Config config, const Task& task, const comm::Site& site) {
  config.lora = task.model.lora;  // which may be an adapter's
  comm::Enlist request{to_yaml(config), task.settings, task.text.vocab_size, task.model.eos_ids,
                       site};
  std::ranges::copy(task.text.eos_ids, std::back_inserter(request.eos_ids));
  return request;
}

void load_ranks(Peers& peers, const Config& config, const Task& task,
                const std::optional<Checkpoint>& checkpoint) {
  comm::Load load{enlistment(config, task, {}), task.source, task.inputs.model};
  load.is_frozen = config.learner.is_frozen;
  if (checkpoint) load.checkpoint = checkpoint->folder;
  std::set<std::string> loading;
  for (int64_t rank = 0; rank < config.learner.ranks; ++rank) {
    load.sampling.site = peers.site_of(rank_name(rank));
    peers.send({rank_name(rank), load});
    loading.insert(rank_name(rank));
  }
  peers.hear_from(loading);
}

void save_settings(Peers& peers, const Task& task, const fs::path& folder) {
  for (const char* name : {"config.json", "generation_config.json"}) {
    const fs::path file = fs::path(task.source.folder) / name;
    if (fs::exists(file)) policy::write_json(folder / name, policy::read_json_object(file));
  }
  if (task.model.lora.rank > 0)
    policy::write_adapter_config(folder, task.model.lora, task.source.base, task.source.revision);
  peers.ask<comm::Saved>(kTextWorker, comm::Save{folder});
}

}  // namespace cohort::run
