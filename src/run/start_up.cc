#include "run/start_up.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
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

std::string digest_of_settings(const Task& task, const std::string& tokenizer_digest) {
  nlohmann::json settings = {nlohmann::json::parse(task.settings), task.model.eos_ids,
                             task.model.lora.alpha, tokenizer_digest};
  if (task.model.lora.rslora) settings.push_back("rslora");
  return fmt::format("{:016x}", policy::hash_of(settings.dump()));
}

Inputs inputs_of(const Task& task, const std::optional<Checkpoint>& checkpoint) {
  const comm::ModelFound& source = task.source;
  std::string settings = digest_of_settings(task, task.text.tokenizer_digests.at(0));
  for (const std::string& digest : task.text.tokenizer_digests) {
    if (checkpoint && checkpoint->inputs.settings == digest_of_settings(task, digest))
      settings = checkpoint->inputs.settings;
  }
  return {policy::ModelFiles(source.folder, {}, task.model.tied_head).fingerprint(),
          source.revision,
          source.adapter ? policy::checksum_of(fs::path(*source.adapter) / policy::kAdapterWeights)
                         : "",
          settings,
          task.text.data_digest,
          task.text.reward_digests};
}

/// Reads the model's settings as its weights bear them out. A resume keeps its run's head.
void inspect_model(Task& task, const Config& config, const std::optional<Checkpoint>& checkpoint) {
  const fs::path folder = task.source.folder;
  std::optional<bool> tied_head;
  if (checkpoint) tied_head = policy::read_model_config(checkpoint->settings()).tied_head;
  task.model = policy::ModelFiles(folder, {task.source.adapter, config.lora}, tied_head).config();

  policy::LoraConfig asked = config.lora;
  asked.excluded = task.model.lora.excluded;
  if (const policy::LoraConfig& own = task.model.lora; asked.rank > 0 && asked != own) {
    throw std::invalid_argument(fmt::format(
        "model.lora differs from the adapter in {}, which has rank {}, alpha {}, rslora {} and the "
        "targets {}. Leave it out, to use the adapter's.",
        config.model_path, own.rank, own.alpha, own.rslora, fmt::join(own.targets, ", ")));
  }
  nlohmann::json settings = policy::read_json_object(folder / "config.json");
  if (settings.contains("tie_word_embeddings") && settings["tie_word_embeddings"] == true)
    settings["tie_word_embeddings"] = task.model.tied_head;
  task.settings = settings.dump();
  if (task.model.has_dropout) {
    task.warnings.emplace_back(
        "Warning: the model's attention_dropout is left out, so that the learner computes what "
        "the sampler did.");
  }
}

/// All ids that end a completion, each once.
comm::TokenIds eos_ids_of(const Task& task) {
  comm::TokenIds ids;
  for (const auto& listed : {task.text.eos_ids, task.model.eos_ids}) {
    for (const int32_t id : listed) {
      if (std::ranges::count(ids, id) == 0) ids.push_back(id);
    }
  }
  return ids;
}

/// With it, transformers' generate() stops where the run's completions did.
nlohmann::json generation_config_of(const Task& task) {
  const fs::path file = fs::path(task.source.folder) / "generation_config.json";
  nlohmann::json settings =
      fs::exists(file) ? policy::read_json_object(file) : nlohmann::json::object();
  if (const comm::TokenIds ids = eos_ids_of(task); !ids.empty()) settings["eos_token_id"] = ids;
  settings.erase("_from_model_config");  // under which config.json's ids would count
  return settings;
}

}  // namespace

Task prepare(Peers& peers, const Config& config, const std::optional<Checkpoint>& checkpoint) {
  const auto find_model = [&](bool weights) {
    const comm::FindModel request{config.model_path, weights, config.model_revision,
                                  config.model_base, checkpoint ? checkpoint->inputs.revision : ""};
    return peers.ask<comm::ModelFound>(kTextWorker, request);
  };
  comm::Prepare request{
      .data = config.data,
      .rewards = {.workers = config.reward_workers, .python = config.reward_python},
      .schedule = {config.seed, config.steps, config.epochs, config.rollout.prompts_per_step,
                   config.rollout.max_completion_length, config.rollout.num_generations},
      .resumes = checkpoint.has_value()};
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
  inspect_model(task, config, checkpoint);
  task.inputs = inputs_of(task, checkpoint);
  return task;
}

comm::Enlist enlistment(Config config, const Task& task, const comm::Site& site) {
  config.lora = task.model.lora;  // which may be an adapter's
  return {to_yaml(config),  task.settings, task.text.vocab_size,
          eos_ids_of(task), site,          config.lora.excluded};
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

FileTexts collect_settings(Peers& peers, const Task& task) {
  const Scratch scratch(peers.private_folder() / "settings");
  const fs::path& folder = scratch.path();
  policy::write_json(folder / "config.json", nlohmann::json::parse(task.settings));
  policy::write_json(folder / "generation_config.json", generation_config_of(task));
  if (task.model.lora.rank > 0)
    policy::write_adapter_config(folder, task.model.lora, task.source.base, task.source.revision);
  peers.ask<comm::Saved>(kTextWorker, comm::Save{folder});
  return read_folder(folder);
}

}  // namespace cohort::run
