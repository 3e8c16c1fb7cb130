#include "run/roles/self_test.h"

#include <ATen/Context.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/randn.h>

#include <fmt/format.h>
#include <bit>
#include <cmath>
#include <numeric>
#include <set>

#include "policy/decoder.h"
#include "policy/ops/checked_ops.h"
#include "rollout/cuda_graph_cache.h"

namespace cohort::run {
namespace {

using policy::KeyLocation;
using policy::kPageSlots;

constexpr policy::Span kPrompt{0, 7};
constexpr int32_t kMembers = 2;

/// One layer of each kind. Heads and the hidden size stay, since they choose the kernels. What only
/// costs time and memory shrinks, and so does a window, so that a few tokens pass it.
policy::ModelConfig miniature_of(const policy::ModelConfig& model) {
  constexpr int64_t kMaxWidth = 1024;
  policy::ModelConfig small = model;
  small.vocab_size = small.layer_input_rows = std::min(model.vocab_size, kMaxWidth);
  small.lora.excluded.clear();
  small.frozen.clear();
  small.unquantized.clear();
  small.layers.clear();
  std::set<std::tuple<int64_t, bool, bool>> kinds;
  for (policy::LayerConfig layer : model.layers) {
    auto* attention = std::any_cast<policy::Attention>(&layer.mixer.value);
    const policy::MixerNeeds needs = layer.mixer->needs();
    const int64_t shape = attention != nullptr ? attention->head_dim : -needs.state;
    if (!kinds.emplace(shape, needs.window > 0, layer.experts.has_value()).second) continue;
    if (attention != nullptr) {
      attention->window = std::min(attention->window, kPrompt.length - 2);
      attention->score_divisor = std::sqrt(attention->head_dim);
      attention->kv_layer.reset();
    }
    layer.mlp.size = std::min(layer.mlp.size, kMaxWidth);
    if (auto& experts = layer.experts)
      experts->count = std::min(experts->count, 2 * experts->active);
    small.layers.push_back(layer);
  }
  return small;
}

/// `count` ids of a vocabulary, which begin with another for each `seed`.
std::vector<int32_t> some_ids(int32_t count, int32_t seed, int64_t vocab_size) {
  std::vector<int32_t> ids(count);
  for (int32_t i = 0; i < count; ++i) ids[i] = static_cast<int32_t>((seed + (5 * i)) % vocab_size);
  return ids;
}

/// Their scales are about 1 / 64 in either format.
at::Tensor random_blocks(int64_t bytes, at::Device device) {
  constexpr int64_t kWords = policy::QuantBlock::kBytes / 4;
  const at::Tensor words = at::randn({bytes / 4 / kWords, kWords}, at::device(device));
  words.select(1, kWords - 1).fill_(std::bit_cast<float>(0x3C903C70));
  return words.flatten().view(at::kByte);
}

class SelfTest {
 public:
  using Cache = std::vector<policy::LayerCache>;

  SelfTest(policy::ModelConfig model, const std::shared_ptr<const policy::Ops>& ops)
      : model_(std::move(model)),
        tuned_(model_, ops, {model_.vocab_size}),
        checked_(model_, policy::make_checked_ops(ops), {model_.vocab_size}),
        weights_(tuned_.make_weights()) {
    for (policy::UnitWeights& unit : weights_.units) {
      std::vector<at::Tensor> buffers;
      for (const policy::BufferLayout& buffer : unit.layout().buffers) {
        if (buffer.kind == policy::ParameterKind::kQuantized) {
          buffers.push_back(random_blocks(buffer.size, ops->device()));
          continue;
        }
        const at::Tensor& values = buffers.emplace_back(at::randn(
            {buffer.size}, at::device(ops->device()).dtype(buffer.dtype(ops->precision()))));
        for (const policy::Parameter& parameter : buffer.parameters) {  // so that nothing overflows
          const bool is_vector = parameter.shape.size() == 1;
          parameter.view(values).mul_(is_vector ? 0.5 : 1 / std::sqrt(parameter.shape.back()));
        }
      }
      unit.bind(buffers);
    }
  }

  /// A prompt and its completions, forward and backward.
  void train() const {
    const at::AutoGradMode grad_mode(true);
    std::vector<policy::Segment> segments = {{kPrompt, {}, kPrompt}};
    for (int32_t member = 0; member < kMembers; ++member) {
      const policy::Span rows{segments.back().tokens.end(), 4 + member};
      segments.push_back({rows, kPrompt, rows});
    }
    std::vector<int32_t> rows(segments.back().tokens.end());
    std::iota(rows.begin(), rows.end(), 0);
    const policy::Batch batch =
        checked_.make_batch(some_ids(segments.back().tokens.end(), 0, model_.vocab_size), segments,
                            rows, KeyLocation::kInBatch);
    std::ignore =
        checked_.logprobs(weights_.root(), batch, forward(checked_, batch, {}), batch.ids);
  }

  /// A prefill and two decoding passes. The first of those captures the graph.
  void sample() const {
    const at::NoGradGuard no_grad;
    const Cache for_checks = prefilled(checked_);
    const Cache for_eager_passes = prefilled(tuned_);
    const Cache for_graph = prefilled(tuned_);
    rollout::CudaGraphCache graphs;
    for (int32_t length = 1; length <= 2; ++length) {
      rollout::Plan plan{.ids = some_ids(kMembers, length, model_.vocab_size)};
      for (int32_t member = 0; member < kMembers; ++member) {
        plan.segments.push_back({{member, 1}, kPrompt, {(1 + member) * kPageSlots, length}});
        plan.outputs.push_back(member);
      }
      const policy::Batch batch = batch_of(checked_, plan);
      std::ignore =
          checked_.next_token(weights_.root(), batch, forward(checked_, batch, for_checks));

      if (!tuned_.ops().supports_cuda_graphs()) continue;
      rollout::CudaGraphCache::pad(plan);
      const rollout::PassOutput replayed =
          graphs.run(batch_of(tuned_, plan), [&](const policy::Batch& inputs) {
            return rollout::PassOutput{forward(tuned_, inputs, for_graph)};
          });
      policy::require_agreement("the replay of a CUDA graph", replayed.hidden,
                                forward(tuned_, batch_of(tuned_, plan), for_eager_passes));
    }
  }

  /// A decoding pass after a long prompt, for which attention takes another way.
  void sample_far() const {
    const at::NoGradGuard no_grad;
    const policy::Span prompt{kPageSlots, policy::kLongKeys + kPageSlots};
    Cache cache;
    for (size_t layer = 0; layer < model_.layers.size(); ++layer) {
      const bool is_recurrent = model_.layers[layer].mixer->needs().has_state();
      cache.push_back(checked_.make_cache(layer, is_recurrent ? 2 * kPageSlots : prompt.end()));
      for (const at::Tensor& part : cache.back())
        part.copy_(at::randn(part.sizes(), part.options()));
    }
    const rollout::Plan plan{{0}, {{{0, 1}, prompt, {0, 1}}}};
    std::ignore = forward(checked_, batch_of(checked_, plan), cache);
  }

 private:
  static policy::Batch batch_of(const policy::Decoder& decoder, const rollout::Plan& plan) {
    return decoder.make_batch(plan.ids, plan.segments, plan.outputs, KeyLocation::kInCache);
  }

  [[nodiscard]] at::Tensor forward(const policy::Decoder& decoder, const policy::Batch& batch,
                                   const Cache& cache) const {
    return decoder.forward(weights_, batch, cache).hidden;
  }

  [[nodiscard]] Cache prefilled(const policy::Decoder& decoder) const {
    Cache cache;
    for (size_t layer = 0; layer < model_.layers.size(); ++layer) {
      cache.push_back(decoder.make_cache(layer, int64_t{1 + kMembers} * kPageSlots));
      for (const at::Tensor& part : cache.back()) part.zero_();  // since whole caches are compared
    }
    const rollout::Plan plan{some_ids(kPrompt.length, 0, model_.vocab_size),
                             {{kPrompt, {}, kPrompt}}};
    std::ignore = forward(decoder, batch_of(decoder, plan), cache);
    return cache;
  }

  policy::ModelConfig model_;
  policy::Decoder tuned_;
  policy::Decoder checked_;
  policy::ModelWeights weights_;
};

}  // namespace

void run_self_test(const policy::ModelConfig& model,
                   const std::shared_ptr<const policy::Ops>& ops) {
  at::manual_seed(0);  // so that a failure repeats
  try {
    const SelfTest test(miniature_of(model), ops);
    test.train();
    test.sample();
    test.sample_far();
  } catch (const policy::Mismatch& mismatch) {
    throw std::runtime_error(
        fmt::format("The GPU failed its self-test: {}. Set kernels: reference, which is slower but "
                    "uses only PyTorch's plain ops.",
                    mismatch.what()));
  }
}

}  // namespace cohort::run
