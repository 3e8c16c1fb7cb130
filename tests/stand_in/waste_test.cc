// What sampling costs on a GPU, counted on the stand-in.
#include <ATen/ops/randn.h>
#include <gtest/gtest.h>

#include "policy/gpu.h"
#include "rollout/sampler.h"
#include "stand_in/stand_in.h"
#include "stand_in/team.h"

namespace cohort::stand_in {
namespace {

/// The kernels of one replayed decoding pass, in a model with Qwen2's biases and Qwen3's norms.
int64_t kernels_of_a_pass(size_t layers, int64_t lora_rank) {
  const policy::ModelConfig config{.vocab_size = 50,
                                   .hidden_size = 32,
                                   .layers = {layers,
                                              {{.heads = 2,
                                                .kv_heads = 1,
                                                .head_dim = 16,
                                                .qk_norm = policy::QkNorm::kEachHead,
                                                .qkv_bias = true},
                                               {32}}},
                                   .lora = {.rank = lora_rank}};
  const auto ops =
      make_ops(policy::Kernels::kTuned, policy::Precision::kBf16Mixed, policy::gpu::open(0));
  rollout::Sampler sampler({config, ops, {50}}, {}, {}, /*seed=*/1);
  size_t unit = 0;
  for (const policy::UnitLayout& layout : policy::unit_layouts(config)) {
    std::vector<at::Tensor> buffers;
    for (const policy::BufferLayout& buffer : layout)
      buffers.push_back(at::randn({buffer.size}).mul(0.1).to(kDevice));
    sampler.load(0, unit++, buffers);
  }
  sampler.add({0, {{.ids = {1, 2, 3}}}});
  sampler.run_pass();  // the prefill
  sampler.run_pass();  // the capture
  const int64_t before = counts.kernels;
  sampler.run_pass();
  return counts.kernels - before;
}

TEST(StandInCounts, ALayerOfADecodingPassIs12KernelsAnd20WithLora) {
  EXPECT_EQ(kernels_of_a_pass(2, 0) - kernels_of_a_pass(1, 0), 12);
  EXPECT_EQ(kernels_of_a_pass(2, 4) - kernels_of_a_pass(1, 4), 20);
}

TEST(StandInCounts, TopKAndTopPEachTakeThreePassesOverTheVocabulary) {
  const at::Tensor logprobs = at::randn({150'000}).mul(3).log_softmax(0);
  const auto passes = [&](int64_t top_k, double top_p) {
    using policy::gpu::Sample;
    const Sample::Request request{0, 0.5, /*temperature_ratio=*/0};
    Sample::Result result{};
    const float entropy = 0;
    const Team team;
    Sample{logprobs.const_data_ptr<float>(),
           0,
           logprobs.numel(),
           &entropy,
           top_k,
           top_p,
           0,
           &request,
           &result}(team, 0);
    EXPECT_EQ(result.id, logprobs.argmax().item<double>());
    return static_cast<double>(team.visits) / static_cast<double>(logprobs.numel());
  };
  EXPECT_NEAR(passes(50, 1) - passes(0, 1), 3, 0.25);  // the rest is the search among the bins
  EXPECT_NEAR(passes(0, 0.9) - passes(0, 1), 3, 0.25);
}

}  // namespace
}  // namespace cohort::stand_in
