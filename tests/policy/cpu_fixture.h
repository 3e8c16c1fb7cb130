#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Parallel.h>
#include <ATen/ops/randn.h>
#include <gtest/gtest.h>

#include <random>

#include "policy/ops/cpu/instruction_sets.h"
#include "policy/ops/ops.h"

namespace cohort::policy {

/// Runs a test in each precision, on each instruction set that this machine has.
class CpuTest : public testing::TestWithParam<std::tuple<std::string, Precision>> {
 public:
  static auto all() {
    return testing::Combine(testing::ValuesIn(cpu::instruction_sets()),
                            testing::Values(Precision::kFp32, Precision::kBf16Mixed,
                                            Precision::kFp16Mixed, Precision::kFp8Mixed));
  }
  static std::string name(const testing::TestParamInfo<ParamType>& info) {
    const auto& [set, precision] = info.param;
    return set + "_" + std::to_string(static_cast<int>(precision));
  }

 protected:
  void SetUp() override { cpu::use_instruction_set(std::get<0>(GetParam())); }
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
  std::shared_ptr<const Ops> tuned = make_ops(Kernels::kTuned, precision);
  std::shared_ptr<const Ops> reference = make_ops(Kernels::kReference, precision);

 private:
  int threads_ = at::get_num_threads();
  at::Generator generator_ = at::detail::createCPUGenerator(1);
  std::mt19937 random_{1};
};

}  // namespace cohort::policy
