#include "run/cli/estimate.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <ranges>

#include "learner/objective.h"
#include "learner/packing.h"
#include "policy/activation_store.h"
#include "policy/model/layout.h"
#include "rollout/cache_layout.h"

namespace cohort::run {
namespace {

/// The sizes of an unsharded model, in bytes.
struct Sizes {
  double trained = 0;  // trainable weights, in the dtype that the decoder reads
  double frozen = 0;
  double quantized = 0;  // of the frozen ones
  double state = 0;      // master weights, gradients and Adam's two moments
  double largest_unit = 0;
};

Sizes sizes_of(const policy::ModelConfig& model, const RunPlan& plan) {
  const policy::Precision precision = plan.precision;
  Sizes sizes;
  for (const policy::UnitLayout& unit : policy::unit_layouts(model)) {
    double bytes = 0;
    for (const policy::BufferLayout& buffer : unit.buffers) {
      const auto size_in = [&](at::ScalarType dtype) {
        return static_cast<double>(buffer.size * at::elementSize(dtype));
      };
      if (buffer.trains && plan.trains()) {
        sizes.trained += size_in(buffer.dtype(precision));
        sizes.state += 4 * size_in(policy::master_dtype(precision));
      } else {
        sizes.frozen += size_in(buffer.dtype(precision));
      }
      if (buffer.kind == policy::ParameterKind::kQuantized) sizes.quantized += size_in(at::kByte);
      bytes += size_in(buffer.dtype(precision));
    }
    sizes.largest_unit = std::max(sizes.largest_unit, bytes);
  }
  return sizes;
}

int64_t element_bytes(const RunPlan& plan) {
  return static_cast<int64_t>(at::elementSize(policy::compute_dtype(plan.precision)));
}

bool has_reference(const RunPlan& plan) {
  return learner::Objective(plan.learner).reads(learner::Column::kReferenceLogprobs);
}

double head_bytes(const RunPlan& plan, const policy::ModelConfig& model) {
  return static_cast<double>(model.vocab_size * model.hidden_size * element_bytes(plan));
}

/// The largest stack of matrices in four bits, once it is widened. A CPU takes one expert at a
/// time.
double widened_bytes(const RunPlan& plan, const policy::ModelConfig& model, bool on_gpu) {
  int64_t most = 0;
  int64_t stack = 0;
  for (const policy::Parameter& matrix : policy::block_matrices_of(model)) {
    const int64_t at_once = on_gpu || matrix.shape.size() == 2 ? 1 : matrix.shape[0];
    stack = (matrix.role.first_output > 0 ? stack : 0) + (matrix.weights() / at_once);
    if (matrix.is_in_blocks) most = std::max(most, stack);
  }
  return static_cast<double>(most * element_bytes(plan));
}

/// What the largest block keeps of one token for the backward pass: the fp32 input and the output
/// of each branch's first norm, the input of any other norm, the mixer's activations, and the
/// MLP's gate, up and their product. Each active expert keeps those, its input and its output.
double block_bytes(const RunPlan& plan, const policy::ModelConfig& model) {
  int64_t most = 0;
  for (const auto& [mixer, mlp, branch_scale, modules, experts] : model.layers) {
    int64_t own = (model.hidden_size * (modules.mlp_output_norm.empty() ? 2 : 4)) +
                  mixer->needs().activations + (3 * mlp.size);
    if (experts)
      own += experts->active *
             ((2 * model.hidden_size) + ((experts->clamped ? 5 : 3) * experts->size));
    if (model.layer_input_size > 0) own += (4 * model.hidden_size) + (5 * model.layer_input_size);
    most = std::max(most, own);
  }
  return static_cast<double>((8 * model.hidden_size) + (most * element_bytes(plan)));
}

/// The largest of a value over the model's layers.
double most_in_a_layer(const policy::ModelConfig& model,
                       const std::function<int64_t(const policy::LayerConfig&)>& value_of) {
  return static_cast<double>(std::ranges::max(model.layers | std::views::transform(value_of)));
}

/// What LibTorch's allocator takes from a GPU beyond the tensors' own bytes. It rounds its blocks,
/// and also holds cuBLAS's workspaces and the graphs' pool.
double allocator_overhead(double tensor_bytes) { return (0.03 * tensor_bytes) + (256 << 20); }

int64_t divide_up(int64_t value, int64_t divisor) { return (value + divisor - 1) / divisor; }

/// The tokens of `count` prompts, of which one is the longest and the others are average.
int64_t tokens_of_prompts(std::span<const int64_t> lengths, int64_t count) {
  return std::ranges::max(lengths) +
         ((count - 1) * std::reduce(lengths.begin(), lengths.end()) / std::ssize(lengths));
}

}  // namespace

// The trainable weights count once more for the reference model, if there is one, and once more on
// a CPU for the snapshot that workers may fetch. A sampler on a CPU holds a copy packed for its
// kernels, but not of matrices in four bits. On a GPU only FP8's weights are packed, and the
// snapshot lies on the host.
ResidentBytes resident_bytes(const RunPlan& plan, const policy::ModelConfig& model, bool on_gpu) {
  const Sizes sizes = sizes_of(model, plan);
  const int64_t shards = plan.learner.shards();
  const double weights = sizes.trained + sizes.frozen;
  const double copies =
      1 + (has_reference(plan) ? 1 : 0) + (plan.takes_workers() && !on_gpu ? 1 : 0);
  // Gathered units and their fp32 gradients. Gloo reduces a further copy of those.
  const double units_in_flight = on_gpu ? 4 : 8;
  // A reference that follows the policy has masters too, which are a quarter of the state.
  const double state =
      sizes.state * (has_reference(plan) && plan.learner.grpo.sync_ref_model ? 1.25 : 1);
  const double offloaded =
      on_gpu && plan.learner.offload_optimizer ? state - (0.25 * sizes.state) : 0;
  const double learner = ((state - offloaded + (copies * sizes.trained) + sizes.frozen) /
                          static_cast<double>(shards)) +
                         (shards > 1 ? units_in_flight * sizes.largest_unit : 0);

  double packed = 0;
  if (!on_gpu) {
    packed =
        weights - sizes.quantized + head_bytes(plan, model);  // the embedding stays unpacked too
  } else if (plan.precision == policy::Precision::kFp8Mixed) {
    packed = weights / 2;
  }
  const double own_sampler = packed + (shards > 1 ? (on_gpu ? weights : sizes.quantized) : 0);
  return {.rank = learner + (plan.rollout.workers == 0 ? own_sampler : 0),
          .worker = packed + (on_gpu ? weights : sizes.trained + sizes.quantized),
          .offloaded = offloaded / static_cast<double>(shards)};
}

double teacher_bytes(const RunPlan& plan, const policy::ModelConfig& teacher) {
  const Sizes sizes = sizes_of(teacher, plan);
  return (sizes.trained + sizes.frozen) / static_cast<double>(plan.learner.shards());
}

double batch_bytes(const RunPlan& plan, const policy::ModelConfig& model) {
  // Its id, its log-prob, its version and its experts.
  const auto token_bytes = static_cast<double>(16 + model.experts_per_token());
  const rollout::Options& options = plan.rollout;
  const int64_t copies = options.max_staleness + 2;  // the coordinator's, and the ranks' shares
  return token_bytes *
         static_cast<double>(copies * options.prompts_per_step * options.num_generations) *
         static_cast<double>(options.max_completion_length);
}

int64_t training_tokens(const RunPlan& plan, std::span<const int64_t> prompt_lengths) {
  const rollout::Options& rollout = plan.rollout;
  const int64_t completions = divide_up(
      divide_up(rollout.prompts_per_step, plan.learner.grpo.minibatches) * rollout.num_generations,
      plan.learner.ranks);
  const int64_t share =
      tokens_of_prompts(prompt_lengths, divide_up(completions, rollout.num_generations)) +
      (completions * rollout.max_completion_length);
  const int64_t longest = std::ranges::max(prompt_lengths);
  const int64_t warmup_share =
      plan.longest_demonstration * divide_up(plan.warmup.rows_per_step, plan.learner.ranks);
  return std::max(
      {longest + rollout.max_completion_length,
       std::min(share, learner::max_tokens_with(longest, plan.learner.tokens_per_pass())),
       plan.longest_demonstration, std::min(warmup_share, plan.learner.tokens_per_pass())});
}

double training_bytes(const RunPlan& plan, const policy::ModelConfig& model,
                      std::span<const int64_t> prompt_lengths, bool on_gpu) {
  constexpr double kBlocksAtWork = 3;  // the temporaries of a backward pass, in blocks' worth
  const auto tokens = static_cast<double>(training_tokens(plan, prompt_lengths));
  const double block = block_bytes(plan, model);
  // With activation checkpointing a block keeps only its fp32 input.
  const double kept =
      plan.learner.recomputes_blocks() ? static_cast<double>(4 * model.hidden_size) : block;
  // A held prompt has keys and values, their fp32 gradients, and those of any reference model.
  const int64_t held_element = 4 + (element_bytes(plan) * (has_reference(plan) ? 2 : 1));
  const int64_t held = std::ranges::max(prompt_lengths) * held_element *
                       rollout::sampling_costs(model, plan.precision, on_gpu).slot_bytes /
                       element_bytes(plan);
  const double activations = (static_cast<double>(model.layers.size()) * tokens * kept) +
                             static_cast<double>(held) + (tokens * kBlocksAtWork * block) +
                             ((on_gpu ? 1 : 2) * widened_bytes(plan, model, on_gpu));
  // A CPU packs the LM head, and makes the logits and probabilities of 72 rows at a time.
  const auto vocabulary = static_cast<double>(model.vocab_size);
  if (!on_gpu) return activations + head_bytes(plan, model) + (72 * 8 * vocabulary);

  // A GPU makes the logits of 512.
  const double mixer = most_in_a_layer(model, [](const policy::LayerConfig& layer) {
    return layer.mixer->needs().gpu_backward_bytes;
  });
  const double recomputed = plan.learner.recomputes_blocks() ? block : 0;
  const double all = activations + (512 * 4 * vocabulary) + (tokens * (mixer + recomputed));
  return all + allocator_overhead(all);
}

double kept_bytes(const RunPlan& plan, const policy::ModelConfig& model,
                  std::span<const int64_t> prompt_lengths, int64_t free_bytes) {
  if (!plan.reuses_activations()) return 0;
  const rollout::Options& options = plan.rollout;
  const int64_t group =
      std::ranges::max(prompt_lengths) + (options.num_generations * options.max_completion_length);
  const int64_t token = policy::ActivationStore::token_bytes(model, plan.precision);
  const int64_t budget =
      policy::ActivationStore::tokens_within(free_bytes, token, plan.learner.tokens_per_pass());
  return static_cast<double>(
      token * std::min(budget, group * options.prompts_per_step / plan.learner.ranks));
}

SamplingBytes sampling_bytes(const RunPlan& plan, const policy::ModelConfig& model,
                             const PromptLengths& prompts, const rollout::Limits& limits,
                             bool on_gpu) {
  const rollout::Options& options = plan.rollout;
  const int64_t samplers = options.workers > 0 ? options.workers : plan.learner.ranks;
  const int64_t completion = limits.cost_of(rollout::whole_pages(options.max_completion_length));
  const rollout::SamplingCosts costs = rollout::sampling_costs(model, plan.precision, on_gpu);
  // For each sequence, a GPU's prefill copies a layer's recurrent state a few times, and its
  // decoding may take all experts, in a graph and in its warm-up.
  const double on_gpu_alone = most_in_a_layer(model, [&](const policy::LayerConfig& layer) {
    const auto& experts = layer.experts;
    return (16 * layer.mixer->needs().fp32_state) +
           (experts ? 2 * experts->count * (model.hidden_size + (3 * experts->size)) *
                          element_bytes(plan)
                    : 0);
  });
  const double sequence_bytes =
      static_cast<double>(costs.distribution_bytes) + (on_gpu ? on_gpu_alone : 0);
  SamplingBytes most;
  const auto count = [&](std::span<const int64_t> lengths, int64_t groups, int64_t members) {
    if (lengths.empty()) return;
    const int64_t sequences = std::min(divide_up(groups, samplers) * members, limits.sequences);
    const int64_t running = divide_up(sequences, members);
    const int64_t prompt_tokens = tokens_of_prompts(lengths, running);
    const int64_t slots =
        (running * limits.cost_of(divide_up(prompt_tokens, running), rollout::kPromptStates)) +
        (sequences * completion);
    // A prompt, or a sequence that is computed again, also needs slots for one pass beyond its
    // window.
    rollout::Limits prefilling = limits;
    prefilling.headroom += limits.prefill_tokens;
    const int64_t least = prefilling.cost_of(rollout::whole_pages(std::ranges::max(lengths)),
                                             rollout::kPromptStates) +
                          prefilling.cost_of(rollout::whole_pages(options.max_completion_length));
    // CacheLayout grows it to a quarter more than is in use.
    const int64_t cache = std::min(std::max(least, slots + (slots / 4)), limits.slots);
    const int64_t rows = sequences + std::min(prompt_tokens, limits.prefill_tokens);
    const auto bytes = [](int64_t items, auto each) {
      return static_cast<double>(items) * static_cast<double>(each);
    };
    most = {std::max(most.cache, bytes(cache, costs.slot_bytes)),
            std::max(most.least_cache, bytes(least, costs.slot_bytes)),
            std::max(most.pass,
                     bytes(rows, block_bytes(plan, model)) + bytes(sequences, sequence_bytes))};
  };
  count(prompts.train, options.prompts_per_step * (options.max_staleness >= 2 ? 2 : 1),
        options.num_generations);
  count(prompts.eval, std::ssize(prompts.eval), options.eval_generations);
  if (!on_gpu) return most;
  most.pass += 2 * widened_bytes(plan, model, on_gpu);  // in the graphs' pool, and outside it
  most.pass += allocator_overhead(most.cache + most.pass);
  return most;
}

}  // namespace cohort::run
