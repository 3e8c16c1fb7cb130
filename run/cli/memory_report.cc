#include "run/cli/memory_report.h"

#include <ATen/Parallel.h>

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <algorithm>

#include "policy/gpu.h"
#include "policy/model/weights.h"
#include "rollout/memory.h"

namespace cohort::run {
namespace {

constexpr double kGiB = 0x1p30;
constexpr double kLoggerBytes = 0.06 * kGiB;

std::string gib(double bytes) { return fmt::format("{:.{}f}", bytes / kGiB, bytes < kGiB ? 2 : 1); }

/// The memory of all processes of a run, in bytes.
class RunMemory {
 public:
  RunMemory(Config config, const policy::ModelConfig& model, const PromptLengths& prompts,
            const ProcessMemory& measured, const Hardware& hardware)
      : config_(std::move(config)),
        on_gpu_(hardware.on_gpu),
        libraries_((on_gpu_ ? 2 : 0.17) * kGiB),
        resident(resident_bytes(config_, model, on_gpu_)),
        tokens(training_tokens(config_, prompts.train)),
        training(training_bytes(config_, model, tokens, on_gpu_)),
        others(static_cast<double>(measured.supervisor + measured.text_worker +
                                   (config_.reward_workers * measured.reward_process)) +
               (static_cast<double>(config_.log.to.size()) * kLoggerBytes)) {
    // A sampler sizes itself by what is free when a batch begins.
    const double sampler = libraries_ + (has_workers() ? resident.worker : resident.rank);
    const double taken = on_gpu_ ? sampler : total(resident.rank, resident.worker);
    const double free = std::max(0.0, hardware.bytes.value_or(0x1p60) - taken);
    const int64_t ranks = config_.learner.ranks;
    const int64_t workers = config_.rollout.workers;
    const int64_t at_once = config_.rollout.max_staleness > 0 ? ranks + workers
                            : has_workers()                   ? workers
                                                              : ranks;
    const rollout::SamplingCosts costs = rollout::sampling_costs(model, config_.precision, on_gpu_);
    const rollout::Limits limits = rollout::limits_for(
        {on_gpu_, std::max<int64_t>(1, hardware.threads / at_once), static_cast<int64_t>(free)},
        costs,
        config_.rollout.memory_fraction / static_cast<double>(on_gpu_ ? 1 : ranks + workers));
    sampling = sampling_bytes(config_, model, prompts, limits, on_gpu_);
  }

  [[nodiscard]] bool has_workers() const { return config_.rollout.workers > 0; }

  /// A rank that samples does not train meanwhile, so the two use the same memory.
  [[nodiscard]] double rank_work() const {
    return std::max(training, has_workers() ? 0 : sampling.cache + sampling.pass);
  }
  [[nodiscard]] double rank() const { return libraries_ + resident.rank + rank_work(); }
  [[nodiscard]] double worker() const {
    return libraries_ + resident.worker + sampling.cache + sampling.pass;
  }

  /// What must fit in Hardware::bytes.
  [[nodiscard]] double peak() const { return total(rank() - libraries_, worker() - libraries_); }
  /// The part of that which no length or batch size changes.
  [[nodiscard]] double fixed() const { return total(resident.rank, resident.worker); }

 private:
  /// Each GPU holds one process, whereas the host holds them all.
  [[nodiscard]] double total(double rank, double worker) const {
    if (on_gpu_) return libraries_ + std::max(rank, has_workers() ? worker : 0);
    return others + (static_cast<double>(config_.learner.ranks) * (libraries_ + rank)) +
           (static_cast<double>(config_.rollout.workers) * (libraries_ + worker));
  }

  Config config_;
  bool on_gpu_;
  double libraries_;

 public:
  ResidentBytes resident;
  int64_t tokens;  // in training, at once
  double training;
  double others;  // the processes that hold no model
  SamplingBytes sampling;
};

/// The changes to a config that could make its run fit.
std::string remedies(const Config& config, const RunMemory& run, const Hardware& hardware,
                     bool has_adapter) {
  std::vector<std::string> all;
  if (run.fixed() > hardware.bytes) {
    if (!has_adapter) all.emplace_back("set model.lora.rank");
    all.emplace_back(hardware.on_gpu ? "raise learner.ranks and learner.shard_size"
                                     : "lower learner.ranks, rollout.workers or reward_workers");
    all.emplace_back("use a smaller model");
  } else {
    if (!config.learner.activation_checkpointing)
      all.emplace_back("set learner.activation_checkpointing");
    if (run.tokens <= config.learner.micro_batch_tokens) {
      all.emplace_back("lower learner.micro_batch_tokens");
    } else {
      all.emplace_back("lower data.max_prompt_tokens or rollout.max_completion_length");
    }
    if (run.sampling.cache + run.sampling.pass > run.training)
      all = {"lower rollout.memory_fraction"};
  }
  return fmt::format("{}", fmt::join(all, ", or "));
}

double count_parameters(const policy::ModelConfig& model) {
  int64_t count = 0;
  for (const policy::UnitLayout& unit : policy::unit_layouts(model)) {
    for (const policy::BufferLayout& buffer : unit) count += buffer.size;
  }
  return static_cast<double>(count);
}

}  // namespace

Hardware this_machine(const Config& config, const ProcessMemory& running) {
  const bool has_gpu = config.device != Device::kCpu && policy::gpu::count() > 0;
  Hardware hardware{has_gpu || config.device == Device::kCuda, at::get_num_threads()};
  if (has_gpu) hardware.bytes = policy::gpu::properties(0).bytes;
  if (!hardware.on_gpu) {
    hardware.bytes = rollout::free_host_memory() + running.supervisor + running.text_worker +
                     (config.reward_workers * running.reward_process);
  }
  return hardware;
}

std::string report_memory(const Config& config, const policy::ModelConfig& model,
                          const PromptLengths& prompts, const ProcessMemory& measured,
                          const Hardware& hardware) {
  const RunMemory run(config, model, prompts, measured, hardware);
  const char* memory = hardware.on_gpu ? "GPU memory" : "Memory";
  const auto [shortest, longest] = std::ranges::minmax(prompts.train);
  std::string text = fmt::format(
      "Model: {:.0f} million parameters, {} layers\n"
      "The {} prompts read have {} to {} tokens. If completions reach their limit of {}:\n"
      "{} of each rank ({}): about {} GiB, with {} of weights and optimizer state and {} of "
      "activations or KV cache\n",
      count_parameters(model) / 1e6, model.layers, prompts.train.size(), shortest, longest,
      config.rollout.max_completion_length, memory, config.learner.ranks, gib(run.rank()),
      gib(run.resident.rank), gib(run.rank_work()));
  if (const int64_t shards = config.learner.shards(); shards > 1)
    text += fmt::format("That is with {} shards, which learner.shard_size sets\n", shards);
  if (run.has_workers()) {
    text += fmt::format("{} of each worker ({}): about {} GiB, with up to {} of KV cache\n", memory,
                        config.rollout.workers, gib(run.worker()), gib(run.sampling.cache));
  }
  text += fmt::format(
      "Memory of the other processes: about {} GiB, with {} for the text worker and {} for each "
      "reward process ({})\n",
      gib(run.others), gib(static_cast<double>(measured.text_worker)),
      gib(static_cast<double>(measured.reward_process)), config.reward_workers);
  if (!hardware.on_gpu) text += fmt::format("Memory in all: about {} GiB\n", gib(run.peak()));

  if (hardware.bytes && run.peak() > *hardware.bytes) {
    text += fmt::format("Warning: that is over the {} GiB {}. To fit, {}.\n", gib(*hardware.bytes),
                        hardware.on_gpu ? "of this machine's GPU" : "that this machine has free",
                        remedies(config, run, hardware, model.lora.rank > 0));
  } else if (run.sampling.least_cache > run.sampling.cache) {
    text += fmt::format(
        "Warning: the longest sequence needs {} GiB of KV cache, but there is room for {}. Raise "
        "rollout.memory_fraction, or lower data.max_prompt_tokens or "
        "rollout.max_completion_length.\n",
        gib(run.sampling.least_cache), gib(run.sampling.cache));
  }
  return text;
}

}  // namespace cohort::run
