// Sampling on a GPU against sampling on the CPU, which test_sampling.py holds to transformers.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/tensor.h>
#include <gtest/gtest.h>

#include <random>
#include <set>

#include "policy/gpu.h"
#include "policy/ops/ops.h"
#include "stand_in/team.h"

namespace cohort::policy {
namespace {

std::vector<SampledToken> sample(const at::Tensor& logits, at::Device device, int32_t count,
                                 const SamplingFilters& filters, double temperature_ratio = 1) {
  const at::Tensor logprobs = logits.log_softmax(1).to(device);
  std::mt19937 random(1);
  std::vector<SampleRequest> requests(count);
  for (int32_t i = 0; i < count; ++i)
    requests[i] = {i % logits.size(0), std::uniform_real_distribution()(random), temperature_ratio};
  return make_ops(Kernels::kTuned, Precision::kFp32, device)
      ->sample({logprobs, logprobs.exp(), logprobs.amax(1)}, requests, filters);
}

TEST(GpuSampling, IsTheCpusWithoutFilters) {
  const at::Tensor logits = at::randn({3, 1237}, at::detail::createCPUGenerator(1)).mul(3);
  for (const double ratio : {1.0, 0.6, 0.0}) {
    const auto expected = sample(logits, at::kCPU, 60, {}, ratio);
    const auto actual = sample(logits, gpu::open(0), 60, {}, ratio);
    for (size_t i = 0; i < expected.size(); ++i) {
      EXPECT_EQ(actual[i].id, expected[i].id);
      EXPECT_EQ(actual[i].logprob, expected[i].logprob);
      EXPECT_EQ(actual[i].entropy, expected[i].entropy);
    }
  }
}

/// The CPU lays the kept tokens out by likelihood and the GPU by id, so here those are the same.
TEST(GpuSampling, IsTheCpusWithFiltersWhenTheIdsAreSorted) {
  const at::Tensor logits = std::get<0>(
      at::randn({2, 1100}, at::detail::createCPUGenerator(2)).mul(3).sort(1, /*descending=*/true));
  for (const SamplingFilters filters : std::vector<SamplingFilters>{{.top_k = 1},
                                                                    {.top_k = 7},
                                                                    {.top_k = 2000},
                                                                    {.top_p = 0.6},
                                                                    {.top_p = 1e-9},
                                                                    {.min_p = 0.3},
                                                                    {.min_p = 1},
                                                                    {12, 0.7, 0.1}}) {
    const auto expected = sample(logits, at::kCPU, 100, filters);
    const auto actual = sample(logits, gpu::open(0), 100, filters);
    for (size_t i = 0; i < expected.size(); ++i) EXPECT_EQ(actual[i].id, expected[i].id);
  }
}

TEST(GpuSampling, FindsTheCutoffAmongWeightsThatDifferOnlyInTheirLastBits) {
  const at::Tensor logits = at::arange(40).mul(-3e-7).unsqueeze(0);
  for (const SamplingFilters filters :
       std::vector<SamplingFilters>{{.top_k = 13}, {.top_p = 0.31}}) {
    const at::Tensor logprobs = logits.to(gpu::open(0));
    const std::vector<SampleRequest> last = {{0, 1 - 1e-9}};
    const auto ops = make_ops(Kernels::kTuned, Precision::kFp32, logprobs.device());
    EXPECT_EQ(ops->sample({logprobs, {}, logprobs.amax(1)}, last, filters).at(0).id, 12);
  }
}

TEST(GpuSampling, KeepsTiesAndNeverAnImpossibleToken) {
  const at::Tensor logits = at::tensor({0.F, 0.1F, 0.4F, 0.F, 0.4F, 0.1F, 0.F}).log().unsqueeze(0);
  const auto ids = [&](const SamplingFilters& filters, double ratio = 1) {
    std::set<int32_t> all;
    for (const SampledToken& token : sample(logits, gpu::open(0), 200, filters, ratio))
      all.insert(token.id);
    return all;
  };
  EXPECT_EQ(ids({}), (std::set{1, 2, 4, 5}));
  EXPECT_EQ(ids({.top_k = 1}), (std::set{2, 4}));
  EXPECT_EQ(ids({.top_k = 6}), (std::set{1, 2, 4, 5}));
  EXPECT_EQ(ids({}, 0), std::set{2});
}

TEST(GpuSampling, ReportsLogitsThatAreNotFinite) {
  const at::Tensor logits = at::tensor({1.F, NAN, 2.F}).unsqueeze(0);
  const SampledToken token = sample(logits, gpu::open(0), 1, {2, 0.9, 0.1}).at(0);
  EXPECT_TRUE(std::isnan(token.entropy));
}

TEST(SamplingKernel, TopKAndTopPEachTakeThreePassesOverTheVocabulary) {
  const at::Tensor logprobs = at::randn({150'000}).mul(3).log_softmax(0);
  const auto passes = [&](int64_t top_k, double top_p) {
    using gpu::Sample;
    const Sample::Request request{0, 0.5, /*temperature_ratio=*/0};
    Sample::Result result{};
    const float entropy = 0;
    const stand_in::Team team;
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
}  // namespace cohort::policy
