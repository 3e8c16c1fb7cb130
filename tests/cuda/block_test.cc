// Every kernel on the real Block, with a thread for each lane, under ThreadSanitizer. The results
// must be those of the stand-in's team of one, which ops_test.cc holds to the reference ops.
#include <gtest/gtest.h>

#include <random>
#include <set>

#include "cuda/lanes.h"
// It must come after the lanes.
#include "cuda/block.h"
#include "stand_in/team.h"

namespace cohort::policy::gpu {
namespace {

constexpr int64_t kRows = 2;

/// Seeded operands, so that two of these make the same.
class Operands {
 public:
  template <typename Value>
  Value* array(std::vector<Value> values) {
    const auto owned = std::make_shared<std::vector<Value>>(std::move(values));
    readers_.emplace_back([owned](std::vector<double>& all) {
      for (const Value value : *owned) {
        // An integer's low bits are those that a double would lose.
        if constexpr (std::is_integral_v<Value>) {
          all.push_back(static_cast<double>(value % 97));
        } else {
          all.push_back(static_cast<double>(value));
        }
      }
    });
    return owned->data();
  }

  template <typename Value = float>
  Value* random(int64_t size, float low = -2, float high = 2) {
    std::vector<Value> values(size);
    for (Value& value : values) value = std::uniform_real_distribution(low, high)(random_);
    return array(std::move(values));
  }

  float* scratch(int64_t size) { return array(std::vector<float>(size)); }

  Rows fp32(int64_t width, int64_t rows = kRows, float low = -2) {
    return {random(rows * width, low), Dtype::kF32, width, width};
  }
  Rows fp16(int64_t width, int64_t rows = kRows) {
    return {random<c10::Half>(rows * width), Dtype::kF16, width, width};
  }

  [[nodiscard]] std::vector<double> all_values() const {
    std::vector<double> all;
    for (const auto& read : readers_) read(all);
    return all;
  }

 private:
  std::mt19937 random_{1};
  std::vector<std::function<void(std::vector<double>&)>> readers_;
};

std::vector<Kernel> all_kernels(Operands& x) {
  constexpr int64_t kWidth = 1003;  // whole packs, a part of one, and a row that is not aligned
  constexpr int64_t kHead = 24;
  constexpr int64_t kChannels = 400;
  std::vector<int64_t> choices(600);
  for (int64_t i = 0; i < 600; ++i) choices[i] = i * i % 7 % kRows;
  const auto norm = [&] { return RmsNorm{x.fp32(kWidth), x.fp32(kWidth), 1e-6, x.fp16(kWidth)}; };
  const auto logits = [&] { return Logits{x.random(kRows * kWidth), kWidth, kWidth - 3, 1.5}; };
  const auto targets = [&] { return x.array<int64_t>({0, 999}); };
  const auto flat = [&](float low = -2) { return x.fp32(kChunk + 77, 1, low); };
  return {
      norm(),
      AddAndNorm{x.fp32(kWidth), x.fp16(kWidth), norm()},
      RmsNormBackward{x.fp32(kWidth), x.random(kWidth), 1e-6, x.fp16(kWidth), x.fp32(kWidth),
                      x.fp32(kWidth)},
      Rope{x.fp16(20 * kHead), kHead, x.fp32(kHead - 6), 1, x.fp16(20 * kHead)},
      Glu{x.fp16(2 * kWidth), Activation::kSilu, x.fp16(kWidth)},
      GluBackward{x.fp16(2 * kWidth), Activation::kGeluTanh, x.fp16(kWidth), x.fp16(2 * kWidth)},
      Quantise{x.fp16(kWidth), 1, x.random<c10::Float8_e4m3fn>(kRows * 1008), 1008,
               x.random(kRows)},
      Widen{reinterpret_cast<QuantBlock*>(x.random(kRows * 16 * 9)), Quantization::kNf4,
            levels_of(Quantization::kNf4), x.fp16(1024)},
      PrepareQkv{x.fp16(60 * kHead), kHead, x.fp32(60 * kHead), x.fp32(kHead), x.fp32(kHead), 1e-6,
                 x.fp32(kHead - 6), x.fp32(kHead - 6), x.array<int32_t>({2, -1}),
                 x.fp16(10 * kHead, 4 * kRows), 4, x.fp16(10 * kHead, 3), x.fp16(10 * kHead, 3)},
      JoinPrefix{x.fp16(10 * kHead, 4 * kRows), x.fp16(10 * kHead, 4 * kRows),
                 x.fp32(4 * kRows, 10), x.fp32(4 * kRows, 10), kHead, 4, x.random(40),
                 x.fp16(40 * kHead)},
      AttendToCache{x.fp16(kHead),
                    2,
                    x.fp16(kHead, 400),
                    x.fp16(kHead, 400),
                    {x.array<int32_t>({3}), x.array<int32_t>({300})},
                    {x.array<int32_t>({350}), x.array<int32_t>({9})},
                    0.2,
                    x.random(2),
                    x.scratch(kRows * (AttendToCache::kTile + kHead)),
                    x.fp16(kHead)},
      DeltaNetStep{x.fp32(kChannels + 200 + 8, 1), x.array<int32_t>({1, 1}), 2, 50, 4, 50,
                   x.fp32(4, kChannels), x.random(4), x.random(4), x.random(50), 1e-6,
                   x.fp32(kChannels, 6), x.random(int64_t{2} * 4 * 50 * 50), x.scratch(kChannels),
                   x.fp32(200, 1)},
      ChooseExperts{x.fp16(200), true, x.array(std::vector<int64_t>(3 * kRows)), x.fp32(3)},
      SortByExpert{x.array(choices), 600, 1,
                   x.array(std::vector<int32_t>(kRows * SortByExpert::kRuns)), x.array(choices),
                   x.array(choices), x.array(choices), x.array<int32_t>({0, 0})},
      SumRows{x.fp16(kWidth, 4), x.array<int64_t>({3, 0, 1, 2}), x.fp32(2), x.fp16(kWidth)},
      SumRowsBackward{x.fp16(kWidth, 4), x.array<int64_t>({3, 0, 1, 2}), x.fp32(2), x.fp16(kWidth),
                      x.fp16(kWidth, 4), x.fp32(2)},
      LogSoftmax{logits(), x.random(kRows)},
      PickLogprobs{logits(), targets(), x.random(kRows), x.random(kRows)},
      LogitsBackward{logits(), 0, targets(), x.random(kRows), x.random(kRows), x.fp16(kWidth)},
      Sample{x.random(kWidth, -9, 0), 0, kWidth, x.random(1), 300, 0.8, 0.01,
             reinterpret_cast<Sample::Request*>(x.array<double>({0, 0.3, 1, 0, 0.9, 2})),
             reinterpret_cast<Sample::Result*>(x.random<double>(3 * kRows))},
      SumSquares{x.random(kChunk + 77), kChunk + 77, x.random<double>(kRows)},
      AdamW{flat(),
            flat(),
            flat(),
            flat(0),
            x.fp16(kChunk + 77, 1),
            {Dither::Grid::kFp16, 5},
            AdamWStep{3, 0.01, 0.9, 0.99, 1e-8, 0.1}.constants(),
            reinterpret_cast<UpdateSums<float>*>(x.random(4 * kRows))},
      Checksum{reinterpret_cast<uint8_t*>(x.random(9000)) + 1, 35'003, x.array<uint64_t>({0, 0})}};
}

TEST(Block, ComputesWhatATeamOfOneDoes) {
  Operands alone;
  Operands together;
  std::set<size_t> kinds;
  for (const Kernel& kernel : all_kernels(alone)) {
    kinds.insert(kernel.index());
    for (int64_t row = 0; row < kRows; ++row)
      std::visit([&](const auto& arithmetic) { arithmetic(stand_in::Team(), row); }, kernel);
  }
  EXPECT_EQ(kinds.size(), std::variant_size_v<Kernel>);
  for (const Kernel& kernel : all_kernels(together)) {
    for (int64_t row = 0; row < kRows; ++row) {
      lanes::run_block(3 * kWarp, [&] {
        std::visit([&](const auto& arithmetic) { arithmetic(Block(), row); }, kernel);
      });
    }
  }
  const std::vector<double> expected = alone.all_values();
  const std::vector<double> actual = together.all_values();
  for (size_t i = 0; i < expected.size(); ++i)  // sums differ by order, and may round to fp16
    ASSERT_NEAR(actual[i], expected[i], 1e-5 + (0x1p-10 * std::abs(expected[i]))) << i;
}

TEST(Block, GivesEveryThreadTheSumAndTheMaximumAtAnySize) {
  for (const int64_t size : {0, 1, 600, 9000}) {
    std::vector<std::pair<int64_t, float>> results(count_threads(size));
    lanes::run_block(count_threads(size), [&] {
      results[threadIdx.x] = {Block().sum(size, [](int64_t i) { return i; }),
                              Block().max(size, [](int64_t i) { return -1 - (i ^ 1); })};
    });
    const float largest = size == 0 ? -INFINITY : size == 1 ? -2 : -1;
    for (const auto& result : results) ASSERT_EQ(result, std::pair(size * (size - 1) / 2, largest));
  }
  EXPECT_EQ(count_threads(9000), kMostThreads);
}

TEST(Block, AMissingBarrierIsReported) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto race = [] {
    std::vector<int> values(int64_t{2} * kWarp);
    lanes::run_block(2 * kWarp, [&] {
      Block().each(std::ssize(values), [&](int64_t i) { values[i] = values[i ^ kWarp] + 1; });
    });
    std::abort();
  };
  EXPECT_DEATH(race(), "ThreadSanitizer: data race");
}

}  // namespace
}  // namespace cohort::policy::gpu
