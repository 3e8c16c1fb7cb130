// Drawing on a GPU against drawing on the CPU, which test_sampling.py holds to transformers.
#include "rollout/draws.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/tensor.h>
#include <gtest/gtest.h>

#include <set>

#include "policy/gpu.h"

namespace cohort::rollout {
namespace {

std::vector<Token> draw(const at::Tensor& logits, at::Device device, const Options& options,
                        int32_t count, int64_t group = 0) {
  const at::Tensor logprobs = logits.log_softmax(1).to(device);
  std::vector<Plan::Draw> draws(count);
  for (int32_t i = 0; i < count; ++i)
    draws[i] = {static_cast<int32_t>(i % logits.size(0)), {group, i, 0}};
  return draw_tokens({logprobs, logprobs.exp(), logprobs.amax(1)}, draws, options, 1);
}

TEST(GpuDraws, AreTheCpusWithoutTruncation) {
  const at::Tensor logits = at::randn({3, 1237}, at::detail::createCPUGenerator(1)).mul(3);
  for (const auto& [group, temperature] : {std::pair{0, 1.0}, {-1, 0.6}, {-1, 0.0}}) {
    const Options options{.eval_temperature = temperature};
    const auto expected = draw(logits, at::kCPU, options, 60, group);
    const auto actual = draw(logits, policy::gpu::open(0), options, 60, group);
    for (size_t i = 0; i < expected.size(); ++i) {
      EXPECT_EQ(actual[i].id, expected[i].id);
      EXPECT_EQ(actual[i].logprob, expected[i].logprob);
      EXPECT_EQ(actual[i].entropy, expected[i].entropy);
    }
  }
}

/// The CPU lays the kept tokens out by likelihood and the GPU by id, so here those are the same.
TEST(GpuDraws, AreTheCpusWithTruncationWhenTheIdsAreSorted) {
  const at::Tensor logits = std::get<0>(
      at::randn({2, 1100}, at::detail::createCPUGenerator(2)).mul(3).sort(1, /*descending=*/true));
  for (const Truncation truncation : std::vector<Truncation>{{.top_k = 1},
                                                             {.top_k = 7},
                                                             {.top_k = 2000},
                                                             {.top_p = 0.6},
                                                             {.top_p = 1e-9},
                                                             {.min_p = 0.3},
                                                             {.min_p = 1},
                                                             {12, 0.7, 0.1}}) {
    const auto expected = draw(logits, at::kCPU, {.truncation = truncation}, 100);
    const auto actual = draw(logits, policy::gpu::open(0), {.truncation = truncation}, 100);
    for (size_t i = 0; i < expected.size(); ++i) EXPECT_EQ(actual[i].id, expected[i].id);
  }
}

TEST(GpuDraws, KeepTiesAndNeverAnImpossibleToken) {
  const at::Tensor logits = at::tensor({0.F, 0.1F, 0.4F, 0.F, 0.4F, 0.1F, 0.F}).log().unsqueeze(0);
  const auto ids = [&](const Options& options, int64_t group) {
    std::set<int32_t> all;
    for (const Token& token : draw(logits, policy::gpu::open(0), options, 200, group))
      all.insert(token.id);
    return all;
  };
  EXPECT_EQ(ids({}, 0), (std::set{1, 2, 4, 5}));
  EXPECT_EQ(ids({.truncation = {.top_k = 1}}, 0), (std::set{2, 4}));
  EXPECT_EQ(ids({.truncation = {.top_k = 6}}, 0), (std::set{1, 2, 4, 5}));
  EXPECT_EQ(ids({.eval_temperature = 0}, -1), std::set{2});
}

TEST(GpuDraws, ReportLogitsThatAreNotFinite) {
  const at::Tensor logits = at::tensor({1.F, NAN, 2.F}).unsqueeze(0);
  const Token token = draw(logits, policy::gpu::open(0), {.truncation = {2, 0.9, 0.1}}, 1).at(0);
  EXPECT_TRUE(std::isnan(token.entropy));
}

}  // namespace
}  // namespace cohort::rollout
