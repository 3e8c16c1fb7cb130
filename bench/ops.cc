// The tuned linear beside ATen's fp32 one, on the largest matrix of a SmolLM2-135M block. And that
// block's attention over 8,192 tokens, with a window and without.
#include <ATen/ops/linear.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/zeros.h>
#include <benchmark/benchmark.h>
#include <malloc.h>

#include "policy/ops/ops.h"

namespace cohort::policy {
namespace {

constexpr int64_t kInputs = 576;
constexpr int64_t kOutputs = 3072;
constexpr int kMatrices = 30;  // taken in turn, so that they do not stay in the cache

template <typename Body>
void measure(benchmark::State& state, const Ops& ops, int matmuls, const Body& body) {
  mallopt(M_MMAP_MAX, 0);         // NOLINT(concurrency-mt-unsafe): reuses memory, as cohort does
  mallopt(M_TRIM_THRESHOLD, -1);  // NOLINT(concurrency-mt-unsafe)
  const at::Tensor input = at::randn({state.range(0), kInputs}).to(ops.dtype());
  std::vector<Weight> weights;
  for (int i = 0; i < kMatrices; ++i) {
    const at::Tensor value = at::randn({kOutputs, kInputs}).to(ops.dtype());
    weights.push_back({value, at::zeros(value.sizes()), ops.pack(value, ops.block_operands())});
  }
  size_t turn = 0;
  while (state.KeepRunning()) body(input, weights[turn++ % kMatrices]);
  state.counters["FLOP"] = {static_cast<double>(2 * kInputs * kOutputs * state.range(0) * matmuls),
                            benchmark::Counter::kIsIterationInvariantRate};
}

void forward(benchmark::State& state, Kernels kernels, Precision precision) {
  const auto ops = make_ops(kernels, precision);
  measure(state, *ops, 1, [&](const at::Tensor& input, const Weight& weight) {
    benchmark::DoNotOptimize(ops->linear(input, weight, {}, ops->block_operands()));
  });
}

void train(benchmark::State& state, Kernels kernels, Precision precision) {
  const auto ops = make_ops(kernels, precision);
  const Weight no_bias;
  measure(state, *ops, 3, [&](const at::Tensor& input, const Weight& weight) {
    const Weight unpacked{weight.value, weight.grad};
    const at::Tensor output =
        ops->linear(input.detach().requires_grad_(), unpacked, no_bias, ops->block_operands());
    output.backward(output.detach());
  });
}

constexpr int32_t kTokens = 8192;

at::Tensor random_heads(int64_t tokens, int64_t heads) {
  return at::randn({tokens, heads, 64}).to(at::kBFloat16);
}

/// The benchmark's argument is the window.
AttentionShape shape_for(const benchmark::State& state) {
  return {9, 3, 64, static_cast<int32_t>(state.range(0))};
}

/// Forward and backward, over one sequence.
void train_attention(benchmark::State& state) {
  const auto ops = make_ops(Kernels::kTuned, Precision::kBf16Mixed);
  const Segments segments =
      ops->describe({{{0, kTokens}, {}, {0, kTokens}}}, KeyLocation::kInBatch, shape_for(state));
  const Qkv qkv{random_heads(kTokens, 9).requires_grad_(), random_heads(kTokens, 3),
                random_heads(kTokens, 3)};
  while (state.KeepRunning()) ops->attention(qkv, segments, {8}).backward(qkv.query.detach());
}

/// One token for each of eight sequences.
void decode_attention(benchmark::State& state) {
  const auto ops = make_ops(Kernels::kTuned, Precision::kBf16Mixed);
  std::vector<Segment> list(8);
  for (int32_t row = 0; row < 8; ++row) list[row] = {{row, 1}, {}, {row * kTokens, kTokens}};
  const Segments segments = ops->describe(list, KeyLocation::kInCache, shape_for(state));
  const KeyValues cache = ops->make_cache(int64_t{8} * kTokens, 3, 64);
  const at::Tensor projected = random_heads(8, 15).flatten(1);
  const at::Tensor rotations = at::randn({8, 64});
  const Weight none;
  const QkvSteps steps{none, none, none, 0, {rotations, rotations}, 3, 64};
  while (state.KeepRunning())
    benchmark::DoNotOptimize(ops->cached_attention(projected, steps, segments, {8}, cache));
}

void decode_sizes(benchmark::Benchmark* benchmark) {
  benchmark->Arg(1)->Arg(8)->Arg(32)->Arg(2048)->UseRealTime();
}

BENCHMARK_CAPTURE(forward, aten_fp32, Kernels::kReference, Precision::kFp32)->Apply(decode_sizes);
BENCHMARK_CAPTURE(forward, tuned_fp32, Kernels::kTuned, Precision::kFp32)->Apply(decode_sizes);
BENCHMARK_CAPTURE(forward, tuned_bf16, Kernels::kTuned, Precision::kBf16Mixed)->Apply(decode_sizes);
BENCHMARK_CAPTURE(forward, tuned_fp16, Kernels::kTuned, Precision::kFp16Mixed)->Apply(decode_sizes);
BENCHMARK_CAPTURE(forward, tuned_fp8, Kernels::kTuned, Precision::kFp8Mixed)->Apply(decode_sizes);
BENCHMARK_CAPTURE(train, aten_fp32, Kernels::kReference, Precision::kFp32)
    ->Arg(2048)
    ->UseRealTime();
BENCHMARK_CAPTURE(train, tuned_fp32, Kernels::kTuned, Precision::kFp32)->Arg(2048)->UseRealTime();
BENCHMARK_CAPTURE(train, tuned_bf16, Kernels::kTuned, Precision::kBf16Mixed)
    ->Arg(2048)
    ->UseRealTime();
BENCHMARK(train_attention)->Arg(0)->Arg(512)->UseRealTime()->Unit(benchmark::kMillisecond);
BENCHMARK(decode_attention)->Arg(0)->Arg(512)->UseRealTime()->Unit(benchmark::kMillisecond);

}  // namespace
}  // namespace cohort::policy
