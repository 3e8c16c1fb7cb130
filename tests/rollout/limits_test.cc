#include "rollout/limits.h"

#include <gtest/gtest.h>

namespace cohort::rollout {
namespace {

TEST(Limits, FollowTheDeviceItsMemoryAndTheVocabulary) {
  const policy::ModelConfig qwen3_8b{
      .vocab_size = 151'936, .layers = {36, {policy::Attention({.kv_heads = 8, .head_dim = 128})}}};
  const auto limits = [&](bool on_gpu, int64_t threads, int64_t gib) {
    return limits_for({on_gpu, threads, gib << 30},
                      sampling_costs(qwen3_8b, policy::Precision::kBf16Mixed, on_gpu), 0.5);
  };
  EXPECT_EQ(limits(true, 1, 9).slots, 32'768);  // a token takes 144 KiB
  EXPECT_EQ(limits(true, 1, 60).sequences, 1024);
  EXPECT_EQ(limits(true, 1, 4).sequences, 441);  // whose log-probs take 256 MiB
  EXPECT_EQ(limits(false, 1, 60).sequences, 128);
  EXPECT_EQ(limits(false, 4, 60).sequences, 512);
  EXPECT_EQ(limits(false, 4, 0).sequences, 1);
}

TEST(Limits, ASamplerIsPacedOnlyWhereThatLetsMostOfALargeBatchBeReused) {
  const auto sequences = [](int64_t batch, int64_t kept) {
    return limits_for({false, 2, int64_t{60} << 30, batch, kept}, {1, 1}, 0.5).sequences;
  };
  EXPECT_EQ(sequences(320, 30), 32);
  EXPECT_EQ(sequences(320, 150), 100);
  EXPECT_EQ(sequences(320, 10), 256);  // its sequences are long
  EXPECT_EQ(sequences(40, 30), 256);   // eight would be left to run alone
}

}  // namespace
}  // namespace cohort::rollout
