#include "run/cli/memory_report.h"

#include <ATen/Parallel.h>

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <algorithm>
#include <numeric>

#include "base/errors.h"
#include "policy/gpu.h"
#include "policy/model/layout.h"
#include "rollout/memory.h"

namespace cohort::run {
namespace {

constexpr double kGiB = 0x1p30;
constexpr double kLoggerBytes = 0.06 * kGiB;

std::string gib(double bytes) { return fmt::format("{:.{}f}", bytes / kGiB, bytes < kGiB ? 2 : 1); }

/// The processes that share the memory of one GPU, or of the host.
struct Tenants {
  int64_t ranks;
  int64_t workers;
};

/// The fullest device of each kind, as share_gpus() fills them. The last one has a sampler.
std::vector<Tenants> devices_of(const RunPlan& plan, const Hardware& hardware) {
  const int64_t ranks = plan.learner.ranks;
  const int64_t workers = plan.rollout.workers;
  if (!hardware.on_gpu) return {{ranks, workers}};
  if (workers == 0) return {{1, 0}};
  const int64_t spare = hardware.gpus - ranks;
  if (plan.device != Device::kCuda || spare < 0) return {{1, 0}, {0, 1}};
  if (spare == 0) return {{1, (workers + ranks - 1) / ranks}};
  return {{1, 0}, {0, (workers + spare - 1) / spare}};
}

ResidentBytes resident_with_teacher(const RunPlan& plan, const Workload& workload, bool on_gpu) {
  ResidentBytes resident = resident_bytes(plan, workload.model, on_gpu);
  if (workload.teacher) resident.rank += teacher_bytes(plan, *workload.teacher);
  return resident;
}

double weights_on(const Tenants& device, const ResidentBytes& resident) {
  return (static_cast<double>(device.ranks) * resident.rank) +
         (static_cast<double>(device.workers) * resident.worker);
}

/// The memory of a run's processes, in bytes.
struct RunMemory {
  bool on_gpu;
  bool has_workers;
  double others;   // the processes that do not hold the policy, on the host
  double batches;  // the sampled tokens, also on the host
  ResidentBytes resident;
  double training;
  SamplingBytes sampling;
  double kept = 0;               // the sampler's activations, which a rank keeps for its learner
  double cache_in_training = 0;  // the KV cache that it holds while it trains ahead

  [[nodiscard]] double libraries() const { return (on_gpu ? 2 : 0.17) * kGiB; }
  [[nodiscard]] double sampler_work() const { return sampling.cache + sampling.pass; }
  /// A rank samples and trains in turn, so the two use the same memory.
  [[nodiscard]] double rank_work() const {
    return has_workers ? training : std::max(training + cache_in_training, sampler_work()) + kept;
  }

  /// What the processes on a device hold whatever the lengths and the batch size.
  [[nodiscard]] double fixed(const Tenants& device) const {
    return (on_gpu ? 0 : others) + weights_on(device, resident) +
           (static_cast<double>(device.ranks + device.workers) * libraries());
  }
  [[nodiscard]] double peak(const Tenants& device) const {
    return fixed(device) + (on_gpu ? 0 : batches) +
           (static_cast<double>(device.ranks) * rank_work()) +
           (static_cast<double>(device.workers) * sampler_work());
  }
};

RunMemory estimate(const RunPlan& plan, const Workload& workload, const ProcessMemory& measured,
                   const Hardware& hardware) {
  const auto& [model, prompts, teacher] = workload;
  const bool on_gpu = hardware.on_gpu;
  RunMemory run{.on_gpu = on_gpu,
                .has_workers = plan.rollout.workers > 0,
                .others = static_cast<double>(measured.total(plan.reward_workers)) +
                          (static_cast<double>(plan.log.to.size()) * kLoggerBytes),
                .batches = batch_bytes(plan, model),
                .resident = resident_with_teacher(plan, workload, on_gpu),
                .training = training_bytes(plan, model, prompts.train, on_gpu)};

  // A sampler sizes itself by its share of the cores, and of what is free when a batch begins.
  const Tenants device = devices_of(plan, hardware).back();
  const int64_t processes = device.ranks + device.workers;
  const bool takes_turns = run.has_workers && plan.rollout.max_staleness == 0;
  const double free = std::max(0.0, hardware.bytes.value_or(0x1p60) - run.fixed(device));
  const rollout::Resources resources{
      on_gpu, std::max<int64_t>(1, hardware.threads / (takes_turns ? device.workers : processes)),
      static_cast<int64_t>(free)};
  const rollout::Limits limits =
      rollout::limits_for(resources, rollout::sampling_costs(model, plan.precision, on_gpu),
                          plan.rollout.memory_fraction / static_cast<double>(processes));
  run.sampling = sampling_bytes(plan, model, prompts, limits, on_gpu);
  if (!on_gpu) run.kept = kept_bytes(plan, model, prompts.train, resources.free_bytes / processes);
  if (plan.can_train_ahead()) run.cache_in_training = std::min(run.sampling.cache, run.kept);
  return run;
}

/// The changes to a config that make room on a device whose weights alone are too large.
std::vector<std::string> weight_remedies(const RunPlan& plan, const Workload& workload,
                                         const Tenants& device, bool on_gpu) {
  if (!plan.trains()) return {"use a smaller model"};
  std::vector<std::string> all;
  if (device.ranks > 0 && workload.model.lora.rank == 0) {
    all.emplace_back("set model.lora.rank");
    if (on_gpu && !plan.learner.offload_optimizer)
      all.emplace_back("set learner.offload_optimizer");
  }
  if (!on_gpu) {
    if (device.ranks > 1) all.emplace_back("lower learner.ranks");
    if (device.workers > 0) all.emplace_back("lower rollout.workers");
    if (plan.reward_workers > 1) all.emplace_back("lower reward_workers");
  } else if (device.ranks + device.workers > 1) {
    all.emplace_back("lower rollout.workers");
  } else if (device.ranks > 0) {
    all.emplace_back("raise learner.ranks and learner.shard_size");
  }
  all.emplace_back("use a smaller model");
  return all;
}

/// The changes that make room on a device whose activations or KV caches are too large.
std::vector<std::string> work_remedies(const RunPlan& plan, const PromptLengths& prompts,
                                       const RunMemory& run, const Tenants& device) {
  if (!run.on_gpu && run.batches > run.peak(device) / 2)
    return {"lower rollout.prompts_per_step or rollout.max_completion_length"};
  std::vector<std::string> all;
  if (device.ranks > 0) {
    if (run.kept > 0) all.emplace_back("turn off learner.reuse_activations");
    if (!plan.learner.recomputes_blocks()) all.emplace_back("set learner.activation_checkpointing");
    all.emplace_back(training_tokens(plan, prompts.train) <= plan.learner.tokens_per_pass()
                         ? "lower learner.micro_batch_tokens"
                         : "lower data.max_prompt_tokens or rollout.max_completion_length");
  }
  if (device.workers > 0 || (!run.has_workers && run.sampler_work() > run.training))
    all.emplace_back("lower rollout.memory_fraction");
  return all;
}

/// A sentence on NF4, if that brings the bytes that a workload takes within the limit.
std::string nf4_remedy(const RunPlan& plan, Workload workload, double limit,
                       const std::function<double(const Workload&)>& bytes_of) {
  policy::ModelConfig& model = workload.model;
  if (model.quantization || plan.precision == policy::Precision::kFp8Mixed) return "";
  model.quantization = policy::Quantization::kNf4;
  const bool needs_lora = plan.trains() && model.lora.rank == 0;
  if (needs_lora) model.lora = policy::resolve_targets({.rank = 16}, model);
  const double bytes = bytes_of(workload);
  if (bytes > limit) return "";
  return fmt::format(" With model.quantization: nf4{}, that is about {} GiB.",
                     needs_lora ? " and model.lora.rank: 16" : "", gib(bytes));
}

/// What one rank has left for training.
double spare_bytes(const RunPlan& plan, const Workload& workload, const Hardware& hardware) {
  const Tenants device = devices_of(plan, hardware).front();
  const RunMemory run = estimate(plan, workload, {}, hardware);
  return (hardware.bytes.value_or(0) - run.fixed(device) -
          (static_cast<double>(device.workers) * run.sampler_work())) /
         static_cast<double>(device.ranks);
}

double count_parameters(const policy::ModelConfig& model) {
  int64_t count = 0;
  for (const policy::BufferLayout& buffer : policy::buffer_layouts(model)) {
    for (const policy::Parameter& parameter : buffer.parameters) count += parameter.weights();
  }
  return static_cast<double>(count);
}

}  // namespace

Hardware this_machine(const RunPlan& plan, const ProcessMemory& running) {
  const bool has_gpu = plan.device != Device::kCpu && policy::gpu::count() > 0;
  Hardware hardware{has_gpu || plan.device == Device::kCuda, policy::gpu::count(),
                    at::get_num_threads()};
  if (has_gpu) hardware.bytes = policy::gpu::properties(0).bytes;
  if (!hardware.on_gpu)
    hardware.bytes = rollout::free_host_memory() + running.total(plan.reward_workers);
  return hardware;
}

Hardware gpus_of(int64_t machines) {
  return {.on_gpu = true,
          .gpus = machines * policy::gpu::count(),
          .bytes = policy::gpu::properties(0).bytes,
          .has_other_machines = machines > 1};
}

void refuse_oversized_weights(const RunPlan& plan, const Workload& workload,
                              const Hardware& hardware) {
  const ResidentBytes resident = resident_with_teacher(plan, workload, hardware.on_gpu);
  for (const Tenants& device :
       hardware.has_other_machines ? std::vector<Tenants>{{1, 0}} : devices_of(plan, hardware)) {
    const double bytes = weights_on(device, resident);
    if (!hardware.bytes || bytes <= *hardware.bytes) continue;
    throw BadInput(fmt::format(
        "The weights{} take {} GiB of a GPU that has {}. To fit, {}.{}",
        device.ranks > 0 && plan.trains() ? " and the optimizer's state" : "", gib(bytes),
        gib(*hardware.bytes),
        fmt::join(weight_remedies(plan, workload, device, hardware.on_gpu), ", or "),
        nf4_remedy(plan, workload, *hardware.bytes, [&](const Workload& other) {
          return weights_on(device, resident_with_teacher(plan, other, hardware.on_gpu));
        })));
  }
}

int64_t default_micro_batch_tokens(const RunPlan& plan, const Workload& workload,
                                   const Hardware& hardware) {
  constexpr int64_t kLargest = 16384;
  constexpr int64_t kSmallest = 256;
  const int64_t usual = learner::Options().tokens_per_pass();
  if (!hardware.on_gpu || !hardware.bytes) return usual;

  const double spare = spare_bytes(plan, workload, hardware);
  const int64_t length = plan.rollout.max_completion_length;
  const auto bytes_with = [&](int64_t tokens, int64_t completion) {
    RunPlan tried = plan;
    tried.learner.micro_batch_tokens = tokens;
    tried.rollout.max_completion_length = completion;
    return training_bytes(tried, workload.model, workload.prompts.train, /*on_gpu=*/true);
  };

  // Past the usual size a micro-batch only saves launches. So it leaves half of the spare memory to
  // what the estimate cannot know, such as a reward model. It is sized for whole groups if one
  // fits, and otherwise for whole sequences.
  const std::vector<int64_t>& prompts = workload.prompts.train;
  const int64_t prompt = std::reduce(prompts.begin(), prompts.end()) / std::ssize(prompts);
  for (const int64_t members : {plan.rollout.num_generations, int64_t{1}}) {
    const int64_t whole = prompt + (members * length);
    const int64_t step = (whole + kSmallest - 1) / kSmallest * kSmallest;
    for (int64_t tokens = kLargest / step * step; tokens > usual; tokens -= step) {
      if (bytes_with(tokens, length) <= spare / 2) return tokens;
    }
  }
  // A completion that is longer than a micro-batch takes the same memory with any smaller one.
  int64_t tokens = usual;
  while (tokens > kSmallest && bytes_with(tokens, std::min(length, tokens / 2)) > spare)
    tokens /= 2;
  return tokens;
}

void fit_to_memory(RunPlan& plan, const Workload& workload, const Hardware& hardware) {
  learner::Options& options = plan.learner;
  if (!options.activation_checkpointing.has_value()) {
    // Half is left to what the estimate cannot know, such as a longer prompt.
    options.activation_checkpointing =
        training_bytes(plan, workload.model, workload.prompts.train, hardware.on_gpu) >
        spare_bytes(plan, workload, hardware) / 2;
  }
  if (!options.micro_batch_tokens)
    options.micro_batch_tokens = default_micro_batch_tokens(plan, workload, hardware);
}

std::string report_memory(RunPlan plan, const Workload& workload, const ProcessMemory& measured,
                          const Hardware& hardware) {
  const auto& [model, prompts, teacher] = workload;
  const bool chooses_micro_batch = !plan.learner.micro_batch_tokens;
  fit_to_memory(plan, workload, hardware);
  const RunMemory run = estimate(plan, workload, measured, hardware);
  const char* memory = hardware.on_gpu ? "GPU memory" : "Memory";
  const auto [shortest, longest] = std::ranges::minmax(prompts.train);
  std::string text = fmt::format(
      "Model: {:.0f} million parameters, {} layers\n"
      "Prompts read: {}, of {} to {} tokens. If completions reach their limit of {}:\n"
      "{} of each rank ({}): about {} GiB, with {} of weights and optimizer state, {} of "
      "activations or KV cache, and {} for libraries\n",
      count_parameters(model) / 1e6, model.layers.size(), prompts.train.size(), shortest, longest,
      plan.rollout.max_completion_length, memory, plan.learner.ranks,
      gib(run.libraries() + run.resident.rank + run.rank_work()), gib(run.resident.rank),
      gib(run.rank_work()), gib(run.libraries()));
  if (chooses_micro_batch && hardware.on_gpu) {
    text +=
        fmt::format("That is with micro-batches of {} tokens, {}\n", plan.learner.tokens_per_pass(),
                    hardware.bytes ? "as a new run on this GPU would choose"
                                   : "since there is no GPU here to size them by");
  }
  if (teacher)
    text += fmt::format("The teacher takes {} GiB of that\n", gib(teacher_bytes(plan, *teacher)));
  if (const int64_t shards = plan.learner.shards(); shards > 1)
    text += fmt::format("That is with {} shards, which learner.shard_size sets\n", shards);
  if (run.resident.offloaded > 0) {
    text += fmt::format("Each rank also keeps {} GiB of optimizer state in the host's memory\n",
                        gib(run.resident.offloaded));
  }
  if (run.has_workers) {
    text += fmt::format("{} of each worker ({}): about {} GiB, with up to {} of KV cache\n", memory,
                        plan.rollout.workers,
                        gib(run.libraries() + run.resident.worker + run.sampler_work()),
                        gib(run.sampling.cache));
  }
  text += fmt::format(
      "Memory of the other processes: about {} GiB, with {} for the batches, {} for the text "
      "worker and {} for each reward process ({})\n",
      gib(run.others + run.batches), gib(run.batches),
      gib(static_cast<double>(measured.text_worker)),
      gib(static_cast<double>(measured.reward_process)), plan.reward_workers);
  if (measured.helpers > 0) {
    text += fmt::format("Reward models, a loss in Python and vision towers take {} GiB of that\n",
                        gib(static_cast<double>(measured.helpers)));
  }
  const std::vector<Tenants> devices = devices_of(plan, hardware);
  if (!hardware.on_gpu)
    text += fmt::format("Memory in all: about {} GiB\n", gib(run.peak(devices[0])));

  for (const Tenants& device : devices) {
    if (!hardware.bytes || run.peak(device) <= *hardware.bytes) continue;
    const std::vector<std::string> remedies =
        run.fixed(device) > *hardware.bytes ? weight_remedies(plan, workload, device, run.on_gpu)
                                            : work_remedies(plan, prompts, run, device);
    return text +
           fmt::format("Warning: {} GiB is over the {} GiB {}. To fit, {}.{}\n",
                       gib(run.peak(device)), gib(*hardware.bytes),
                       hardware.on_gpu ? "of this machine's GPU" : "that this machine has free",
                       fmt::join(remedies, ", or "),
                       nf4_remedy(plan, workload, *hardware.bytes, [&](const Workload& other) {
                         return estimate(plan, other, measured, hardware).peak(device);
                       }));
  }
  if (run.sampling.least_cache > run.sampling.cache) {
    const auto slot =
        static_cast<double>(rollout::sampling_costs(model, plan.precision, run.on_gpu).slot_bytes);
    text += fmt::format(
        "Warning: the longest sequence of training or evaluation needs {:.0f} tokens of KV cache, "
        "but there is room for {:.0f}. Raise rollout.memory_fraction, or lower "
        "data.max_prompt_tokens or rollout.max_completion_length.\n",
        run.sampling.least_cache / slot, run.sampling.cache / slot);
  }
  return text;
}

}  // namespace cohort::run
