#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Parallel.h>
#include <ATen/ops/randn.h>
#include <gtest/gtest.h>

#include <random>

#include "policy/gpu.h"
#include "policy/ops/cpu/instruction_sets.h"
#include "policy/ops/ops.h"

namespace cohort::policy {

constexpr const char* kGpu = "Gpu";

/// Runs a test in each precision, on each of some instruction sets or on kGpu.
class TunedTest : public testing::TestWithParam<std::tuple<std::string, Precision>> {
 public:
  static auto on(const std::vector<std::string>& places) {
    return testing::Combine(testing::ValuesIn(places),
                            testing::Values(Precision::kFp32, Precision::kBf16Mixed,
                                            Precision::kFp16Mixed, Precision::kFp8Mixed));
  }
  static std::string name(const testing::TestParamInfo<ParamType>& info) {
    const auto& [set, precision] = info.param;
    constexpr std::array kNames = {"_bf16", "_fp16", "_fp8", "_fp32"};
    return set + kNames.at(static_cast<size_t>(precision));
  }

 protected:
  void SetUp() override {
    if (!on_gpu) cpu::use_instruction_set(std::get<0>(GetParam()));
  }
  void TearDown() override {
    cpu::use_instruction_set(cpu::instruction_sets().front());
    at::set_num_threads(threads_);
  }

  at::Tensor normal(at::IntArrayRef shape) { return at::randn(shape, generator_); }
  at::Tensor operand(at::IntArrayRef shape) { return normal(shape).to(tuned->dtype()); }
  int32_t between(int32_t low, int32_t high) {
    return std::uniform_int_distribution(low, high)(random_);
  }

  /// Prompts, each followed by its completions, as the learner packs them.
  std::vector<Segment> groups(int count, int32_t longest) {
    std::vector<Segment> segments;
    int32_t row = 0;
    for (int group = 0; group < count; ++group) {
      Span prompt;
      for (int member = 0; member < 3; ++member) {
        const Span rows{row, between(1, longest)};
        segments.push_back({rows, prompt, rows});
        if (member == 0) prompt = rows;
        row = rows.end();
      }
    }
    return segments;
  }

  Precision precision = std::get<1>(GetParam());
  bool on_gpu = std::get<0>(GetParam()) == kGpu;
  at::Device device = on_gpu ? gpu::open(0) : at::kCPU;
  std::shared_ptr<const Ops> tuned = make_ops(Kernels::kTuned, precision, device);
  std::shared_ptr<const Ops> reference = make_ops(Kernels::kReference, precision);

 private:
  int threads_ = at::get_num_threads();
  at::Generator generator_ = at::detail::createCPUGenerator(1);
  std::mt19937 random_{1};
};

}  // namespace cohort::policy
