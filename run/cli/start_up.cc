#include "run/cli/start_up.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <set>

#include "base/checksum.h"
#include "base/errors.h"
#include "base/json_file.h"
#include "comm/protocol/peer_names.h"
#include "learner/objective.h"
#include "policy/model/quantization_config.h"
#include "run/cli/memory_report.h"
#include "run/store/migration.h"

namespace cohort::run {
namespace {

namespace fs = std::filesystem;

/// The most tokens that a sequence of this run may have, and the words for that in an error.
std::pair<int64_t, std::string> context_of(const RunPlan& plan, const policy::ModelConfig& model,
                                           const std::optional<Checkpoint>& checkpoint) {
  if (const int64_t window = model.window(); window > 0 && !passes_window(checkpoint))
    return {window, fmt::format("the model's sliding window of {} tokens", window)};
  if (const int64_t length = model.short_context(); length > 0 && !plan.reaches_past(length)) {
    return {length, fmt::format("the model's short context of {} tokens (a higher "
                                "data.max_prompt_tokens chooses its long one)",
                                length)};
  }
  return {model.max_positions,
          fmt::format("the model's context of {} tokens", model.max_positions)};
}

/// Limits the prompt's length, so that a prompt and its completion fit in the model's context.
void limit_prompts(comm::Prepare& request, const RunPlan& plan, const policy::ModelConfig& model,
                   const std::optional<Checkpoint>& checkpoint) {
  const int64_t completion = plan.rollout.max_completion_length;
  const auto [length, context] = context_of(plan, model, checkpoint);
  const int64_t room = length - completion;
  const std::optional<int64_t> asked = plan.data.max_prompt_tokens;
  if (room < 1) {
    throw BadInput(
        fmt::format("rollout.max_completion_length is {}, which leaves no room for a prompt in {}.",
                    completion, context));
  }
  if (asked > room) {
    throw BadInput(fmt::format(
        "data.max_prompt_tokens and rollout.max_completion_length add up to {}, which is over {}.",
        asked.value_or(0) + completion, context));
  }
  request.data.max_prompt_tokens = asked.value_or(room);
  request.prompt_limit =
      asked ? "data.max_prompt_tokens" : "what rollout.max_completion_length leaves of " + context;
}

/// Keeps the sequences within the teacher's context too.
void fit_to_teacher(comm::Prepare& request, const policy::ModelConfig& teacher) {
  const int64_t room = teacher.max_positions - request.schedule.max_completion_length;
  if (room < 1) {
    throw BadInput(
        fmt::format("rollout.max_completion_length leaves no room for a prompt in the teacher's "
                    "context of {} tokens.",
                    teacher.max_positions));
  }
  if (room >= request.data.max_prompt_tokens) return;
  request.data.max_prompt_tokens = room;
  request.prompt_limit = "what rollout.max_completion_length leaves of the teacher's context";
}

std::string digest_of(const nlohmann::json& facts) {
  return fmt::format("{:016x}", hash_of(facts.dump()));
}

std::string digest_of_settings(const Task& task, const std::string& tokenizer_digest) {
  nlohmann::json settings = {nlohmann::json::parse(task.config_json), task.model.eos_ids,
                             task.model.lora.alpha, tokenizer_digest};
  if (task.model.lora.rslora) settings.push_back("rslora");
  if (!task.model.lora.alphas.empty()) settings.push_back(task.model.lora.alphas);
  return digest_of(settings);
}

std::string digest_of_teacher(const comm::ModelFound& teacher) {
  const policy::ModelFiles files(teacher.folder, {teacher.adapter});
  const policy::ModelConfig& model = files.config();
  nlohmann::json all = {files.digest(), read_json_object(fs::path(teacher.folder) / "config.json"),
                        model.eos_ids, model.lora.alpha, model.lora.rslora};
  if (!model.lora.alphas.empty()) all.push_back(model.lora.alphas);
  return digest_of(all);
}

/// An adapter's generation_config.json adds to its base's.
policy::GenerationConfig generation_of(const comm::ModelFound& model) {
  policy::GenerationConfig all{policy::read_model_config(model.folder).eos_ids,
                               policy::read_generation_config(model.folder).suppressed_ids};
  if (!model.adapter) return all;
  const auto [eos_ids, suppressed_ids] = policy::read_generation_config(*model.adapter);
  std::ranges::copy(eos_ids, std::back_inserter(all.eos_ids));
  std::ranges::copy(suppressed_ids, std::back_inserter(all.suppressed_ids));
  return all;
}

void refuse_fp8(const RunPlan& plan, const policy::ModelConfig& model) {
  if (plan.precision != policy::Precision::kFp8Mixed) return;
  if (model.experts_per_token() == 0 && !model.quantization) return;
  throw BadInput(
      fmt::format("precision.mode is fp8-mixed, but {} have no FP8 matmul. Use bf16-mixed.",
                  model.quantization ? "weights in four bits" : "experts"));
}

void check_quantization(const RunPlan& plan, const policy::ModelConfig& model) {
  refuse_fp8(plan, model);
  if (!model.quantization || !plan.trains() || model.lora.rank > 0) return;
  throw BadInput(fmt::format(
      "Weights in four bits cannot train. Set model.lora.rank to train an adapter over them, or "
      "{}.",
      plan.quantization ? "leave model.quantization out" : "name a 16-bit copy in model.path"));
}

/// Reads the model's config and checks it against the weights. A resume keeps its run's choice of a
/// tied or untied head.
void inspect_model(Task& task, const RunPlan& plan, const std::optional<Checkpoint>& checkpoint) {
  const fs::path folder = task.source.folder;
  std::optional<bool> tied_head;
  if (checkpoint) tied_head = policy::read_model_config(checkpoint->settings()).tied_head;
  task.model = policy::ModelFiles(folder, {task.source.adapter, plan.lora}, tied_head, plan.frozen,
                                  plan.quantization)
                   .config();
  check_quantization(plan, task.model);
  policy::check_frozen(task.model);

  policy::LoraConfig asked = policy::resolve_targets(plan.lora, task.model);
  asked.excluded = task.model.lora.excluded;
  asked.ranks = task.model.lora.ranks;
  asked.alphas = task.model.lora.alphas;
  if (const policy::LoraConfig& own = task.model.lora; asked.rank > 0 && asked != own) {
    throw BadInput(fmt::format(
        "model.lora differs from the adapter in {}, which has rank {}, alpha {}, rslora {} and the "
        "targets {}. Leave it out, to use the adapter's.",
        plan.model_path, own.rank, own.alpha, own.rslora, fmt::join(own.targets, ", ")));
  }
  nlohmann::json settings = read_json_object(folder / "config.json");
  if (policy::read_model_config(folder).tied_head != task.model.tied_head)
    settings["tie_word_embeddings"] = false;
  task.config_json = settings.dump();
  if (plan.quantization && settings.contains(policy::kMergedOverFourBits)) {
    task.warnings.emplace_back(
        "Warning: this model is an adapter merged into four-bit values, and quantising it again "
        "rounds most of that training away. Set model.quantization=null, or name the adapter.");
  }
  task.fingerprint = policy::ModelFiles(folder, {}, task.model.tied_head).fingerprint();
  if (const auto& teacher = task.teacher) {
    const policy::ModelFiles files(teacher->folder, {teacher->adapter}, {}, {},
                                   plan.learner.teacher.quantization);
    refuse_fp8(plan, task.teacher_model.emplace(files.config()));
    task.teacher_fingerprint = files.fingerprint();
  }
  if (task.model.has_dropout && plan.trains()) {
    task.warnings.emplace_back(
        "Warning: the model's dropout is left out, so that the learner computes what "
        "the sampler did.");
  }
  if (const int64_t length = task.model.short_context(); length > 0 && plan.reaches_past(length)) {
    task.warnings.push_back(fmt::format(
        "Warning: sequences may pass {} tokens, so all use the model's long RoPE. transformers "
        "uses it only for those that do.",
        length));
  }
}

/// Other metrics are known only once a step has logged them.
void refuse_best_of_unknown_reward(const RunPlan& plan, const std::vector<std::string>& names) {
  const std::string metric = plan.checkpoint.best.value_or("");
  const auto is_of = [&](const std::string& name) {
    return metric.find(fmt::format("rewards/{}/", name)) != std::string::npos;
  };
  if (!metric.starts_with("rewards/") && !metric.starts_with("eval/rewards/")) return;
  if (std::ranges::any_of(names, is_of)) return;
  throw BadInput(
      fmt::format("checkpoint.best is {}, but it must be a metric such as eval/rewards/NAME/mean, "
                  "and the rewards are named {}.",
                  metric, nlohmann::json(names).dump()));
}

/// All ids that end a completion, each once.
comm::TokenIds eos_ids_of(const Task& task) {
  comm::TokenIds ids;
  for (const auto& listed : {task.prepared.eos_ids, task.request.eos_ids}) {
    for (const int32_t id : listed) {
      if (std::ranges::count(ids, id) == 0) ids.push_back(id);
    }
  }
  return ids;
}

/// A generation_config.json with which transformers' generate() stops where the run's completions
/// did.
nlohmann::json generation_config_of(const Task& task) {
  const fs::path file = fs::path(task.source.folder) / "generation_config.json";
  nlohmann::json settings = fs::exists(file) ? read_json_object(file) : nlohmann::json::object();
  if (const comm::TokenIds ids = eos_ids_of(task); !ids.empty()) settings["eos_token_id"] = ids;
  settings.erase("_from_model_config");  // under which config.json's ids would count
  return settings;
}

bool is_downloaded(const comm::ModelFound& model) {
  return std::ranges::any_of(fs::directory_iterator(model.folder), [](const fs::path& file) {
    return file.extension() == ".safetensors";
  });
}

/// What ranks and workers get. It has the model's own LoRA and quantization, which may be an
/// adapter's.
std::string settings_for_roles(Config config, const Task& task) {
  config.lora = task.model.lora;
  if (task.model.quantization == policy::Quantization::kNf4)
    config.quantization = task.model.quantization;
  return to_yaml(config);
}

void send_loads(Peers& peers, const RunPlan& plan, const Task& task,
                const std::optional<Checkpoint>& checkpoint) {
  comm::Load load{.config = settings_for_roles(plan, task),
                  .tied_head = task.model.tied_head,
                  .model = task.source,
                  .fingerprint = task.fingerprint,
                  .trains = plan.trains(),
                  .teacher = task.teacher,
                  .teacher_fingerprint = task.teacher_fingerprint};
  if (checkpoint) {
    load.checkpoint = checkpoint->folder;
    load.step = checkpoint->position.step;
  }
  for (int64_t rank = 0; rank < plan.learner.ranks; ++rank) {
    load.machine_info = peers.machine_info_of(comm::rank_name(rank));
    peers.send({comm::rank_name(rank), load});
  }
}

}  // namespace

Workload workload_of(const Task& task) {
  Workload workload{task.model, {task.prepared.prompt_lengths}};
  for (const comm::Prompt& prompt : task.prepared.eval_prompts)
    workload.prompts.eval.push_back(std::ssize(prompt.ids));
  workload.teacher = task.teacher_model;
  return workload;
}

Inputs inputs_of(const Task& task, const std::optional<Checkpoint>& checkpoint) {
  const comm::ModelFound& source = task.source;
  std::string settings = digest_of_settings(task, task.prepared.tokenizer_digests.at(0));
  for (const std::string& tokenizer : task.prepared.tokenizer_digests) {
    const std::string digest = digest_of_settings(task, tokenizer);
    if (knows_settings_as(checkpoint, digest)) settings = digest;
  }
  return {.model = task.fingerprint,
          .revision = source.revision,
          .adapter = source.adapter
                         ? checksum_of(fs::path(*source.adapter) / policy::kAdapterWeights)
                         : "",
          .settings = settings,
          .data = task.prepared.data_digest,
          .rewards = task.prepared.reward_digests,
          .passes_window = passes_window(checkpoint),
          .teacher = task.teacher_fingerprint,
          .whole_model = policy::ModelFiles(source.folder, {}, task.model.tied_head).digest(),
          .generation = digest_of({task.generation.eos_ids, task.generation.suppressed_ids}),
          .whole_teacher = task.teacher ? digest_of_teacher(*task.teacher) : "",
          .text = task.prepared.digests};
}

Task prepare(Peers& peers, const RunPlan& plan, const std::optional<Checkpoint>& checkpoint) {
  const auto load = [&](const Task& task) {
    if (peers.on_gpus())
      refuse_oversized_weights(plan, workload_of(task), gpus_of(peers.machines()));
    send_loads(peers, plan, task, checkpoint);
  };
  return prepare(std::bind_front(&Peers::ask_text_worker, &peers), plan, checkpoint, load);
}

Task prepare(const AskTextWorker& ask, const RunPlan& plan,
             const std::optional<Checkpoint>& checkpoint,
             const std::function<void(const Task&)>& on_weights) {
  const auto find_model = [&](bool weights) {
    const comm::FindModel request{plan.model_path, weights, plan.model_revision, plan.model_base,
                                  checkpoint ? checkpoint->inputs.revision : ""};
    return std::get<comm::ModelFound>(ask(request));
  };
  const auto find_teacher = [&](bool weights) -> std::optional<comm::ModelFound> {
    const auto& path = plan.learner.teacher.path;
    if (!path) return {};
    return std::get<comm::ModelFound>(
        ask(comm::FindModel{.path = *path, .weights = weights, .key = "teacher.path"}));
  };
  comm::Prepare request{
      .data = plan.data,
      .rewards = {.workers = plan.reward_workers, .python = plan.reward_python},
      .schedule = {plan.seed, plan.steps, plan.epochs, plan.rollout.prompts_per_step,
                   plan.rollout.max_completion_length, plan.rollout.num_generations, plan.updates,
                   plan.learner.grpo.updates_per_step()},
      .resumes = checkpoint.has_value(),
      .stop = plan.rollout.stop,
      .episodes = plan.episodes,
      .serves = plan.mode == RunMode::kServe};
  if (plan.trains()) {
    request.loggers = plan.log.to;
  } else {
    request.data.train.clear();
  }
  request.model = find_model(false);
  for (const RewardConfig& reward : plan.rewards) request.rewards.sources.push_back(reward.source);
  const policy::ModelConfig model = policy::read_model_config(request.model.folder);
  refuse_fp8(plan, model);
  request.embedding_rows = model.vocab_size;
  const policy::GenerationConfig generation = generation_of(request.model);
  request.eos_ids = generation.eos_ids;
  request.is_wrapped = model.is_wrapped();
  if (model.placeholder) {
    request.tower = {*model.placeholder, plan.device != Device::kCpu,
                     plan.precision == policy::Precision::kFp32};
  }
  policy::resolve_targets(plan.lora, model);  // which refuses a wrong one
  limit_prompts(request, plan, model, checkpoint);
  if (const auto* function = std::get_if<std::string>(&plan.learner.grpo.advantage))
    request.advantage = *function;
  const learner::GrpoOptions& grpo = plan.learner.grpo;
  if (const auto function = learner::loss_function_of(grpo))
    request.loss = {*function, grpo.loss_kwargs, section_as_json(plan, "grpo"), plan.timeout_s};
  if (grpo.router_aux_loss_coef != 0 && model.experts_per_token() == 0)
    throw BadInput("grpo.router_aux_loss_coef is set, but the model has no experts to balance.");
  if (plan.warmup.steps > 0)
    request.warmup = {plan.warmup.data, context_of(plan, model, checkpoint).first};
  request.teacher = find_teacher(false);
  std::optional<policy::ModelConfig> teacher;
  if (request.teacher) {
    teacher = policy::read_model_config(request.teacher->folder);
    fit_to_teacher(request, *teacher);
    // Otherwise the teacher would punish the model's own EOS, and teach one at which it goes on.
    std::ranges::copy(generation_of(*request.teacher).eos_ids, std::back_inserter(request.eos_ids));
  }
  Task task;  // GCC 15 frees the wrong memory when a call inside its braces throws
  const auto find_weights = [&] {
    task.teacher = find_teacher(true);
    task.source = find_model(true);
    inspect_model(task, plan, checkpoint);
    on_weights(task);
  };
  const bool are_on_disk =
      is_downloaded(request.model) && is_downloaded(request.teacher.value_or(request.model));
  if (are_on_disk) find_weights();
  task.prepared = std::get<comm::Prepared>(ask(request));
  const std::vector<std::string>& warnings = task.prepared.warnings;
  task.warnings.insert(task.warnings.begin(), warnings.begin(), warnings.end());
  if (const auto& pass_reward = plan.eval.pass_reward;
      pass_reward && std::ranges::count(task.prepared.reward_names, *pass_reward) == 0) {
    throw BadInput(fmt::format("eval.pass_reward is {}, but the rewards are named {}.",
                               *pass_reward, nlohmann::json(task.prepared.reward_names).dump()));
  }

  refuse_best_of_unknown_reward(plan, task.prepared.reward_names);
  if (teacher && teacher->vocab_size < task.prepared.vocab_size)
    throw BadInput("teacher.path has no embedding for some of the model's tokens.");

  if (!are_on_disk) find_weights();
  task.generation = generation;
  task.request = std::move(request);
  return task;
}

void replace_text_worker(Peers& peers, const Task& task) {
  peers.restart_text_worker();
  const auto now = std::get<comm::Prepared>(peers.ask_text_worker(task.request));
  if (now.digests == task.prepared.digests && now.data_digest == task.prepared.data_digest &&
      now.tokenizer_digests == task.prepared.tokenizer_digests &&
      now.reward_digests == task.prepared.reward_digests)
    return;
  throw std::runtime_error(
      "The new text worker finds other data, code or models than the run began with.");
}

comm::InitSampler make_init_sampler(const RunPlan& plan, const Task& task,
                                    const comm::MachineInfo& machine_info) {
  return {settings_for_roles(plan, task),
          task.config_json,
          task.prepared.vocab_size,
          eos_ids_of(task),
          machine_info,
          {task.model.lora.excluded, task.model.lora.ranks, task.model.lora.alphas,
           task.model.unquantized},
          task.prepared.token_bytes,
          task.generation.suppressed_ids,
          task.prepared.loss_arguments,
          plan.trains_ahead};
}

void start_ranks(Peers& peers, const RunPlan& plan, const Task& task) {
  std::set<std::string> loading;
  for (int64_t rank = 0; rank < plan.learner.ranks; ++rank) {
    const std::string name = comm::rank_name(rank);
    peers.send({name, make_init_sampler(plan, task, peers.machine_info_of(name))});
    loading.insert(name);
  }
  peers.hear_from(loading);
}

FileTexts collect_settings(Peers& peers, const Task& task) {
  const TemporaryFolder scratch(peers.private_folder() / "settings");
  const fs::path& folder = scratch.path();
  write_json(folder / "config.json", nlohmann::json::parse(task.config_json));
  write_json(folder / "generation_config.json", generation_config_of(task));
  if (task.model.lora.rank > 0)
    policy::write_adapter_config(folder, task.model, task.source.base, task.source.revision);
  if (task.model.quantization && !policy::read_model_config(folder).quantization)
    policy::note_nf4_under(folder);
  if (task.model.is_wrapped()) {
    // A processor's chat_template.json is left out, since it would hide the template that was used.
    for (const fs::path& file : fs::directory_iterator(task.source.folder)) {
      if (file.string().ends_with("processor_config.json"))
        fs::copy_file(file, folder / file.filename());
    }
  }
  peers.ask_text_worker(comm::Save{folder});  // which may edit the processor's files
  return read_folder(folder);
}

}  // namespace cohort::run
