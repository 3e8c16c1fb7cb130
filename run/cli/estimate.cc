#include "run/cli/estimate.h"

#include <fmt/format.h>
#include <algorithm>

#include "base/errors.h"
#include "policy/gpu.h"
#include "policy/model/weights.h"
#include "rollout/scheduler.h"
#include "run/cluster/devices.h"

namespace cohort::run {
namespace {

/// The sizes of an unsharded model, in bytes.
struct Sizes {
  double trained = 0;  // trainable weights, in the dtype that the decoder reads
  double frozen = 0;
  double state = 0;  // master weights, gradients and Adam's two moments
  double largest_unit = 0;
  double parameters = 0;  // a count
};

Sizes sizes_of(const policy::ModelConfig& model, policy::Precision precision) {
  Sizes sizes;
  for (const policy::UnitLayout& unit : policy::unit_layouts(model)) {
    double bytes = 0;
    for (const policy::BufferLayout& buffer : unit) {
      const auto size_in = [&](at::ScalarType dtype) {
        return static_cast<double>(buffer.size * at::elementSize(dtype));
      };
      if (buffer.trains) {
        sizes.trained += size_in(buffer.dtype(precision));
        sizes.state += 4 * size_in(policy::master_dtype(precision));
      } else {
        sizes.frozen += size_in(buffer.dtype(precision));
      }
      sizes.parameters += static_cast<double>(buffer.size);
      bytes += size_in(buffer.dtype(precision));
    }
    sizes.largest_unit = std::max(sizes.largest_unit, bytes);
  }
  return sizes;
}

/// The tokens of KV cache that `groups` groups need. It asks the scheduler, which limits how many
/// sequences run at once.
int64_t cache_slots(const rollout::Options& options, int64_t groups, int64_t prompt_tokens) {
  rollout::Scheduler scheduler(options, /*eos_ids=*/{});
  int64_t slots = 0;
  for (int64_t group = 0; group < groups; ++group) {
    scheduler.add({.group = group, .ids = comm::TokenIds(prompt_tokens)});
    const int64_t wanted = scheduler.demand().wanted;
    if (wanted == slots) break;  // further groups only wait
    slots = wanted;
  }
  return slots;
}

std::string gib(double bytes) { return fmt::format("{:.1f}", bytes / 0x1p30); }

/// What would stop the run on this machine. These are only warnings, since the run may be attempted
/// for other machines.
std::string warnings_for_this_machine(const Config& config, double bytes) {
  std::string text;
  try {
    if (!uses_gpus(config.device)) return text;
    const policy::gpu::Properties gpu = policy::gpu::properties(0);
    if (const auto room = static_cast<double>(gpu.bytes); bytes > room)
      text = fmt::format("Warning: that is over the {} GiB of {}.\n", gib(room), gpu.name);
    choose_gpu(config, {.ranks = config.learner.ranks, .workers = config.rollout.workers});
  } catch (const BadInput& refusal) {
    text += fmt::format("Warning: on this machine alone, train would refuse: {}\n", refusal.what());
  }
  return text;
}

}  // namespace

// A rank holds its shard of the optimizer state and of the weights. The trainable weights count
// once more for the reference model if beta is not 0, and once more on a CPU for the snapshot that
// workers fetch. A sharded rank also needs room for a few gathered units. On top come the
// activations of one micro-batch: those of every layer, or with activation checkpointing those of
// one layer and each layer's fp32 input.
//
// A sampler holds the whole model, any copy packed for its kernels, and the KV cache of its share
// of a step's groups. Without workers each rank samples too, but not while it trains, so only the
// larger of the cache and the activations counts.
std::string estimate_memory(const Config& config, const policy::ModelConfig& model,
                            int64_t prompt_tokens) {
  const Sizes sizes = sizes_of(model, config.precision);
  const auto& rollout = config.rollout;
  const auto element_bytes =
      static_cast<int64_t>(at::elementSize(policy::compute_dtype(config.precision)));
  const int64_t shards = config.learner.shards();
  const int64_t group_tokens =
      prompt_tokens + (rollout.num_generations * rollout.max_completion_length);

  const int64_t kv_per_token = 2 * model.kv_heads * model.head_dim;
  const int64_t samplers = rollout.workers > 0 ? rollout.workers : config.learner.ranks;
  const int64_t groups = (rollout.prompts_per_step + samplers - 1) / samplers;
  const double cache = static_cast<double>(cache_slots(rollout, groups, prompt_tokens)) *
                       static_cast<double>(model.layers * kv_per_token * element_bytes);

  const int64_t tokens = std::max(
      prompt_tokens + rollout.max_completion_length,
      std::min(config.learner.micro_batch_tokens, rollout.prompts_per_step * group_tokens));
  const int64_t layer_bytes_per_token =
      (8 * model.hidden_size) + (element_bytes * ((4 * model.hidden_size) + (2 * kv_per_token) +
                                                  (3 * model.intermediate_size)));
  const double activations =
      static_cast<double>(tokens) *
      static_cast<double>(config.learner.activation_checkpointing
                              ? layer_bytes_per_token + (4 * model.hidden_size * model.layers)
                              : layer_bytes_per_token * model.layers);

  // A GPU needs no packed weights but FP8's, and what it publishes lies on the host.
  const bool on_gpu = config.device == Device::kCuda || uses_gpus(config.device);
  const double weights = sizes.trained + sizes.frozen;
  const double copies =
      1 + (config.learner.grpo.beta != 0 ? 1 : 0) + (config.takes_workers() && !on_gpu ? 1 : 0);
  const double learner =
      ((sizes.state + (copies * sizes.trained) + sizes.frozen) / static_cast<double>(shards)) +
      (shards > 1 ? 4 * sizes.largest_unit : 0);
  const double packed =
      !on_gpu ? weights + static_cast<double>(model.vocab_size * model.hidden_size * element_bytes)
      : config.precision == policy::Precision::kFp8Mixed ? weights / 2
                                                         : 0;
  const double own_sampler =
      rollout.workers > 0 ? 0 : packed + (on_gpu && shards > 1 ? weights : 0);
  const double worker = packed + (on_gpu ? weights : sizes.trained);
  const double overhead = (on_gpu ? 2.5 : 0.4) * 0x1p30;  // the libraries, and the head's chunks
  const double work = rollout.workers == 0 ? std::max(activations, cache) : activations;

  const char* memory = on_gpu ? "GPU memory" : "Memory";
  std::string text = fmt::format(
      "Model: {:.0f} million parameters, {} layers\n{} of each rank ({}): about {} GiB, with {} of "
      "weights and optimizer state and {} of activations or KV cache\n",
      sizes.parameters / 1e6, model.layers, memory, config.learner.ranks,
      gib(overhead + learner + own_sampler + work), gib(learner + own_sampler), gib(work));
  if (rollout.workers > 0) {
    text += fmt::format("{} of each worker ({}): about {} GiB, with up to {} of KV cache\n", memory,
                        rollout.workers, gib(overhead + worker + cache), gib(cache));
  }
  if (shards > 1)
    text += fmt::format("That is with {} shards, which learner.shard_size sets\n", shards);
  const double peak =
      overhead + std::max(learner + own_sampler + work, rollout.workers > 0 ? worker : 0);
  if (on_gpu) text += warnings_for_this_machine(config, peak);
  return text;
}

}  // namespace cohort::run
