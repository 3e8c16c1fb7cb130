#include "run/cli/estimate.h"

#include <gmock/gmock.h>

namespace cohort::run {
namespace {

constexpr double kLlama2Parameters = 6'738'415'616;  // of the 7B model, as transformers counts them

std::string estimate(Config config) {
  config.device = Device::kCuda;
  const policy::ModelConfig llama2{.vocab_size = 32000,
                                   .hidden_size = 4096,
                                   .intermediate_size = 11008,
                                   .layers = 32,
                                   .heads = 32,
                                   .kv_heads = 32,
                                   .head_dim = 128};
  return estimate_memory(config, llama2, /*prompt_tokens=*/512);
}

/// The bytes that the estimate gives in GiB just before `words`.
double bytes_before(const std::string& words, const Config& config) {
  const std::string text = estimate(config);
  return 0x1p30 * std::stod(text.substr(text.rfind(' ', text.find(words) - 1)));
}

TEST(Estimate, AWeightTakes18BytesInMixedPrecisionAndShardsDivideThem) {
  const auto per_weight = [](const Config& config) {
    return bytes_before(" of weights", config) / kLlama2Parameters;
  };
  EXPECT_THAT(estimate({}), testing::HasSubstr("6738 million parameters"));
  EXPECT_NEAR(per_weight({}), 4 + 4 + 8 + 2, 0.02);  // master, gradient, Adam's moments and value
  EXPECT_NEAR(per_weight({.learner = {.grpo = {.beta = 0.1}}}), 18 + 2, 0.02);  // and a reference
  // Each rank also holds a few gathered units, of which the model has 33.
  EXPECT_NEAR(per_weight({.rollout = {.workers = 1}, .learner = {.ranks = 8}}), 18.0 / 8, 0.35);
}

TEST(Estimate, TheCacheHoldsEachPromptOnceAndEachCompletion) {
  constexpr double kBytesPerToken = 2 * 32 * 4096 * 2;  // keys and values of 32 layers, in bf16
  for (const int64_t workers : {1, 2}) {
    const Config config{.rollout = {.prompts_per_step = 4,
                                    .num_generations = 8,
                                    .max_completion_length = 1024,
                                    .workers = workers}};
    EXPECT_EQ(bytes_before(" of KV cache", config) * static_cast<double>(workers),
              4 * (512 + (8 * 1024)) * kBytesPerToken);
  }
}

TEST(Estimate, ActivationsFollowTheMicroBatchAndCheckpointingSavesMostOfThem) {
  const auto activations = [](int64_t tokens, bool checkpointing) {
    return bytes_before(
        " of activations",
        {.rollout = {.workers = 1},
         .learner = {.micro_batch_tokens = tokens, .activation_checkpointing = checkpointing}});
  };
  EXPECT_NEAR(activations(8192, false) / activations(2048, false), 4, 0.05);
  EXPECT_LT(activations(8192, true), activations(8192, false) / 5);
}

}  // namespace
}  // namespace cohort::run
