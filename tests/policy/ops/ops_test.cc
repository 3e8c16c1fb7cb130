// Each tuned op against its reference, forward and backward, on sizes that fit no vector or tile.
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/eye.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/tensor.h>

#include "peak_memory.h"
#include "policy/dither_oracle.h"
#include "policy/ops/autograd.h"
#include "policy/ops/ops_fixture.h"
#include "policy/ops/quantized.h"
#include "policy/rounding.h"

namespace cohort::policy {
namespace {

using Tensors = std::vector<at::Tensor>;
using Weights = std::vector<Weight>;
using Op = std::function<at::Tensor(const Ops&, const Tensors&, const Weights&)>;

class OpsTest : public TunedTest {
 protected:
  /// Relative to the largest element: fp32 rounding, or one rounding to 16 bits on each side.
  void expect_close(const at::Tensor& actual, const at::Tensor& expected, double roundings = 1) {
    ASSERT_EQ(actual.sizes(), expected.sizes());
    ASSERT_EQ(actual.scalar_type(), expected.scalar_type());
    const double tolerance = precision == Precision::kFp32        ? 1e-5
                             : precision == Precision::kFp16Mixed ? 0x1p-10
                                                                  : 0x1p-7;
    const auto error = actual.cpu().to(at::kDouble).sub(expected).abs().max().item<double>();
    EXPECT_LE(error, roundings * tolerance * (expected.abs().max().item<double>() + 0.1));
  }

  /// Flash attention also rounds its probabilities, and each head's part of a key's gradient.
  [[nodiscard]] double roundings_of_attention() const {
    return on_gpu && precision != Precision::kFp32 ? 2 : 1;
  }

  /// Flash attention takes multiples of 8.
  [[nodiscard]] int64_t head_size(int64_t odd) const { return on_gpu ? (odd + 7) / 8 * 8 : odd; }

  /// The output, then the gradients of the inputs and the weights.
  static Tensors run(const Ops& ops, const Op& op, const Tensors& inputs, const Tensors& values) {
    Tensors leaves;
    for (const at::Tensor& input : inputs)
      leaves.push_back(input.to(ops.device()).detach().requires_grad_());
    Weights weights;  // their gradients start at 1, which shows that an op adds to them
    for (const at::Tensor& value : values)
      weights.push_back({value.to(ops.device()), at::ones(value.sizes(), ops.device())});
    const at::Tensor output = op(ops, leaves, weights);
    output.backward(
        at::randn(output.sizes(), at::detail::createCPUGenerator(2)).to(output.options()));
    Tensors results = {output};
    for (const at::Tensor& leaf : leaves) results.push_back(leaf.grad());
    for (const Weight& weight : weights) results.push_back(weight.grad);
    return results;
  }

  void expect_agreement(const Op& op, const Tensors& inputs, const Tensors& weights = {},
                        double roundings = 1) {
    const Tensors expected = run(*reference, op, inputs, weights);
    at::set_num_threads(1);
    const Tensors alone = run(*tuned, op, inputs, weights);
    for (size_t i = 0; i < expected.size(); ++i) {
      SCOPED_TRACE(c10::str("result ", i, " for an input of ", inputs[0].sizes()));
      expect_close(alone[i], expected[i], roundings);
    }
    if (on_gpu) return;
    at::set_num_threads(3);
    const Tensors threaded = run(*tuned, op, inputs, weights);
    at::set_num_threads(1);
    for (size_t i = 0; i < alone.size(); ++i) EXPECT_TRUE(alone[i].equal(threaded[i])) << i;
  }
};

INSTANTIATE_TEST_SUITE_P(Cpu, OpsTest, TunedTest::on(cpu::instruction_sets()), TunedTest::name);
INSTANTIATE_TEST_SUITE_P(Gpu, OpsTest, TunedTest::on({kGpu}), TunedTest::name);

TEST_P(OpsTest, GroupedLinearWithEmptyGroups) {
  const at::Tensor ends =
      at::tensor({0, 5, 5, 6, 90, 91, 93, 94, 95, 96, 97, 99, 100, 103, 110, 110}, at::kInt);
  const Op op = [&](const Ops& ops, const Tensors& x, const Weights& w) {
    return ops.grouped_linear(x[0], w[0], ends.to(ops.device()));
  };
  expect_agreement(op, {operand({110, head_size(37)})},
                   {operand({16, head_size(71), head_size(37)})});
}

TEST_P(OpsTest, AMatrixInFourBitsGivesTheBitsOfItsValues) {
  const at::Tensor ends = at::tensor({5, 5, 80}, at::kInt).to(device);
  for (const Quantization format : {Quantization::kNf4, Quantization::kMxfp4}) {
    for (const int64_t inputs : {64, 1600}) {  // the second takes two slices
      const at::Tensor blocks = quantize_to_nf4(normal({3, 72, inputs})).view({3, 72, -1});
      if (format == Quantization::kMxfp4) {
        const at::Tensor scales = blocks.view(at::kBFloat16).view({-1, 18}).slice(1, 16);
        scales.copy_(normal(scales.sizes()).round().exp2());
      }
      const at::Tensor values = weights_of(blocks, format).to(tuned->dtype()).view({3, 72, -1});
      const auto results_of = [&](bool is_grouped, bool is_wide, const at::Tensor& input) {
        const auto of = [&](const at::Tensor& all) {
          return (is_grouped ? all : all[1].slice(0, 1)).to(device);
        };
        const Weight weight{.value = is_wide ? of(values) : of(values).mul(0),
                            .blocks = is_wide ? at::Tensor() : of(blocks),
                            .quantization = format};
        const Op op = [&](const Ops& ops, const Tensors& x, const Weights& /*weights*/) {
          return is_grouped ? ops.grouped_linear(x[0], weight, ends)
                            : ops.linear(x[0], weight, kNoWeight, OperandFormat::kPlain);
        };
        return at::cat(run(*tuned, op, {input}, {}), 1).cpu();
      };
      const at::Tensor input = operand({80, inputs});
      for (const bool is_grouped : {false, true})
        EXPECT_TRUE(
            results_of(is_grouped, false, input).equal(results_of(is_grouped, true, input)));
    }
  }
}

TEST_P(OpsTest, ChooseExpertsWithTies) {
  for (const auto [count, active] : std::vector<std::array<int64_t, 2>>{{1, 1}, {7, 7}, {256, 8}}) {
    const at::Tensor logits = operand({33, count}).mul(4).round();
    for (const bool renormalizes : {false, true}) {
      const ExpertChoices actual = tuned->choose_experts(logits.to(device), active, renormalizes);
      const ExpertChoices expected = reference->choose_experts(logits, active, renormalizes);
      EXPECT_TRUE(actual.experts.cpu().equal(expected.experts));
      EXPECT_TRUE(actual.shares.cpu().allclose(expected.shares));
    }
  }
  // Or a run that has diverged would read past its experts.
  const at::Tensor diverged = at::tensor({1.F, NAN, -INFINITY, NAN, 2.F}).unsqueeze(0).to(device);
  const at::Tensor chosen = tuned->choose_experts(diverged, 3, true).experts.cpu();
  EXPECT_TRUE(chosen[0].equal(at::tensor({1, 3, 4}, at::kLong)));
}

TEST_P(OpsTest, RouteWithEmptyGroups) {
  for (const int64_t tokens : {1, 5, 700}) {
    const at::Tensor chosen = normal({tokens, 20}).argsort(int64_t{1}).slice(1, 0, 3).mul(2);
    const auto [order, rows, places, ends] = tuned->route(chosen.to(device), 41);
    const Routing expected = reference->route(chosen, 41);
    EXPECT_TRUE(order.cpu().equal(expected.order) && rows.cpu().equal(expected.tokens));
    EXPECT_TRUE(places.cpu().equal(expected.places) && ends.cpu().equal(expected.ends));
  }
}

TEST_P(OpsTest, SumRows) {
  const at::Tensor places = normal({900}).argsort().view({300, 3});
  const Op op = [&](const Ops& ops, const Tensors& x, const Weights& /*weights*/) {
    return ops.sum_rows(x[0], places.to(ops.device()), x[1]);
  };
  expect_agreement(op, {operand({900, 77}), normal({300, 3})});
}

TEST_P(OpsTest, ConvolutionAndDeltaRuleOverPromptsAndTheirCompletions) {
  const std::vector<Segment> segments = groups(2, 150);
  const int64_t tokens = segments.back().tokens.end();
  const auto describe = [&](const Ops& ops) {
    return ops.describe_recurrences(segments, KeyLocation::kInBatch, 4);
  };
  const Op convolve = [&](const Ops& ops, const Tensors& x, const Weights& w) {
    return ops.convolve(x[0], describe(ops).taps, w[0]);
  };
  expect_agreement(convolve, {operand({1 + tokens, 531})}, {normal({531, 1, 4})});

  const Op delta_rule = [&](const Ops& ops, const Tensors& x, const Weights& /*weights*/) {
    const Recurrences all = describe(ops);
    const DeltaRule inputs{plain(x[0]), plain(x[1]), plain(x[2]), 2};
    const at::Tensor states = inputs.gates.new_zeros({all.states, 4, 19, 83});
    return with_backward(ops.delta_rule(inputs, all, states), x, [=, &ops](const at::Tensor& grad) {
      const DeltaRule grads = ops.delta_rule_backward(inputs, all, states, grad, states.mul(0));
      return Grads{grads.qkv, grads.gates, grads.rates};
    });
  };
  const at::Tensor rates = at::tensor({0.001F, 0.03F, 0.2F, 1.0F});
  expect_agreement(delta_rule,
                   {operand({tokens, (4 * 19) + (4 * 83)}), normal({tokens, 8}), rates});
}

TEST_P(OpsTest, CachedDeltaNet) {
  for (const auto [key_heads, key_dim, heads, value_dim, taps] :
       std::vector<std::array<int64_t, 5>>{{2, 19, 4, 83, 4}, {1, 128, 1, 128, 2}}) {
    const int64_t channels = (2 * key_heads * key_dim) + (heads * value_dim);
    const Tensors values = {normal({channels, 1, taps}), normal({heads}).sub(2), normal({heads}),
                            normal({value_dim})};
    const RecurrentStates cache{operand({4, taps - 1, channels}),
                                normal({4, heads, key_dim, value_dim})};
    const auto check = [&, own_taps = taps, own_key_heads = key_heads,
                        gates = heads * (value_dim + 2)](const std::vector<Segment>& segments) {
      const at::Tensor projected = operand({segments.back().tokens.end(), channels + gates});
      const auto results_of = [&](const Ops& ops) -> Tensors {
        Weights w;
        for (const at::Tensor& value : values) w.push_back({value.to(ops.device())});
        const RecurrentStates own{cache.tails.to(ops.device()).clone(),
                                  cache.matrices.to(ops.device()).clone()};
        return {ops.cached_delta_net(
                    projected.to(ops.device()), {w[0], w[1], w[2], w[3], 1e-2, own_key_heads},
                    ops.describe_recurrences(segments, KeyLocation::kInCache, own_taps), own),
                own.tails, own.matrices};
      };
      const Tensors expected = results_of(*reference);
      const Tensors actual = results_of(*tuned);
      // The convolution, the delta rule and the norm each round before the gate does.
      for (size_t i = 0; i < actual.size(); ++i) expect_close(actual[i], expected[i], 2);
      return tuned->describe_recurrences(segments, KeyLocation::kInCache, own_taps).steps.defined();
    };
    // A sequence goes on, another begins with its prompt's state, and a prompt begins with none.
    const Span prompt{0, 5};
    EXPECT_EQ(check({{{0, 1}, prompt, {32, 9}}, {{1, 1}, prompt, {64, 1}}, {{2, 1}, {}, {96, 1}}}),
              on_gpu);
    EXPECT_FALSE(check({{{0, 1}, {}, prompt}, {{1, 1}, prompt, {64, 1}}}));  // one after the other
    EXPECT_FALSE(check({{{0, 1}, prompt, {32, 9}}, {{1, 70}, prompt, {64, 70}}}));
  }
}

TEST_P(OpsTest, AdamW) {
  const at::Tensor initial = normal({70'001});
  const at::Tensor initial_value = initial.to(tuned->dtype());
  const auto tensors = [&](at::Device place) {
    const at::Tensor master = initial.to(place).clone();
    return AdamWTensors{master, {}, master.mul(0), master.mul(0), initial_value.to(place).clone()};
  };
  AdamWTensors actual = tensors(device);
  AdamWTensors expected = tensors(at::kCPU);
  for (int64_t number = 1; number <= 3; ++number) {
    const AdamWStep step{number, 0.01, 0.8, 0.95, 1e-3, 0.1, 0.5};
    expected.grad = normal({70'001});
    actual.grad = expected.grad.to(device);
    const at::Tensor sums = tuned->adamw(actual, step).cpu();
    const at::Tensor expected_sums = reference->adamw(expected, step);
    EXPECT_TRUE(sums[0].equal(expected_sums[0]));
    EXPECT_TRUE(sums.slice(0, 2).allclose(expected_sums.slice(0, 2), 1e-4));
    EXPECT_TRUE(actual.master.cpu().allclose(expected.master, 1e-6, 1e-7));
    EXPECT_TRUE(actual.exp_avg.cpu().allclose(expected.exp_avg, 1e-6, 1e-7));
    EXPECT_TRUE(actual.exp_avg_sq.cpu().allclose(expected.exp_avg_sq, 1e-6, 1e-7));
    EXPECT_TRUE(actual.value.equal(actual.master.to(tuned->dtype())));
  }
}

TEST_P(OpsTest, AdamWCountsWhatBf16Loses) {
  // 1 stays 1 and 0 moves. Where the gradient is 0 nothing is attempted.
  const auto cycle = [&](int64_t period) {
    return at::arange(9000).remainder(period).ne(0).to(device, at::kBFloat16);
  };
  const at::Tensor master = cycle(2);
  const at::Tensor counts = tuned->adamw({master, cycle(3), master.mul(0), master.mul(0), master},
                                         {1, 1e-5, 0.9, 0.999, 1e-8});
  EXPECT_TRUE(counts.cpu().slice(0, 0, 2).equal(at::tensor({6000.0, 3000.0})));
}

TEST_P(OpsTest, AdamWDithersAsLoadingDoesAndSumsWhatShows) {
  // From below fp16's smallest value to near its largest.
  const at::Tensor before = normal({70'001}).mul(at::arange(70'001).remainder(41).sub(28).exp2());
  const at::ScalarType dtype = tuned->dtype();
  const Dither dither = dither_for(Rounding::kDither, dtype, "weight", 12'345);
  const auto values_of = [&](const at::Tensor& masters) {
    return dtype == at::kFloat ? masters.clone() : dither_in_fp64(masters, dtype, dither.place);
  };
  for (const auto& ops : {tuned, make_ops(Kernels::kReference, precision, device)}) {
    const at::Tensor master = before.to(device).clone();
    const at::Tensor value = master.new_empty(master.sizes(), dtype);
    round_masters(master, dither, value);
    EXPECT_TRUE(value.cpu().equal(values_of(before)));

    const at::Tensor sums = ops->adamw(
        {master, normal({70'001}).to(device), master.mul(0), master.mul(0), value, dither},
        {1, 1e-6, 0.9, 0.999, 1e-8});
    EXPECT_TRUE(value.cpu().equal(values_of(master.cpu())));
    const at::Tensor movement = master.cpu().to(at::kDouble).sub(before);
    const at::Tensor shown = value.cpu().to(at::kDouble).sub(values_of(before));
    EXPECT_TRUE(sums[2].cpu().allclose(movement.dot(movement), 1e-4, 0));
    EXPECT_TRUE(sums[3].cpu().allclose(shown.dot(movement), 1e-4, 0));
  }
}

TEST_P(OpsTest, AdamWDithersNoFiniteMasterToInfinityAndKeepsWhatIsNotFinite) {
  const float largest = tuned->dtype() == at::kHalf ? 65504 : 0x1.FEp127F;
  const at::Tensor edges = at::tensor({largest, std::nextafter(largest, INFINITY), INFINITY, NAN,
                                       std::bit_cast<float>(0x7FFFFFFF), 0.0F});
  const at::Tensor master =
      edges.repeat(200).mul(at::arange(1200).ge(600).mul(2).sub(1)).to(device);
  const at::Tensor value = master.new_zeros(master.sizes(), tuned->dtype());
  const auto zeros = [&] { return master.new_zeros(master.sizes()); };
  const Dither dither = dither_for(Rounding::kDither, tuned->dtype(), "weight");
  std::ignore =
      tuned->adamw({master, zeros(), zeros(), zeros(), value, dither}, {1, 1e-6, 0.9, 0.999, 1e-8});
  EXPECT_EQ(value.cpu().isfinite().sum().item<int64_t>(), 600);
  EXPECT_TRUE(value.cpu().allclose(master.cpu().to(tuned->dtype()), 0, 0, /*equal_nan=*/true));
}

TEST_P(OpsTest, Linear) {
  std::vector<std::array<int64_t, 3>> shapes = {
      {1, 1, 1}, {3, 1601, 70}, {801, 9, 40}, {5, 33, 801}, {75, 777, 590}};
  for (int i = 0; i < 12; ++i) shapes.push_back({between(1, 90), between(1, 90), between(1, 210)});
  for (const auto [rows, inputs, outputs] : shapes) {
    const Op op = [](const Ops& ops, const Tensors& x, const Weights& w) {
      return ops.linear(x[0], w[0], w[1], ops.block_operands());
    };
    expect_agreement(op, {operand({rows, inputs})},
                     {operand({outputs, inputs}), normal({outputs})});
  }
}

TEST_P(OpsTest, AddLinear) {
  const Op op = [](const Ops& ops, const Tensors& x, const Weights& w) {
    return ops.add_linear(x[0].clone(), x[1], w[0]);
  };
  expect_agreement(op, {operand({37, 70}), operand({37, 9})}, {operand({70, 9})});
}

TEST_P(OpsTest, PackedLinearHasTheSameBits) {
  const at::Tensor input = operand({7, 45}).to(device);
  const at::Tensor matrix = operand({70, 45}).to(device);
  const OperandFormat operands = tuned->block_operands();
  const Weight packed{.value = matrix, .packed = tuned->pack(matrix, operands)};
  EXPECT_TRUE(tuned->linear(input, packed, {}, operands)
                  .equal(tuned->linear(input, {matrix}, {}, operands)));
}

TEST_P(OpsTest, AnOverflowBecomesInfinite) {
  const double large = precision == Precision::kFp16Mixed ? 300 : 1e30;
  const at::Tensor values = at::ones({1, 1}, tuned->dtype()).mul(large).to(device);
  EXPECT_TRUE(tuned->linear(values, {values}, {}, OperandFormat::kPlain).isinf().item<bool>());
}

TEST_P(OpsTest, RmsNorm) {
  const Op op = [](const Ops& ops, const Tensors& x, const Weights& w) {
    return ops.rms_norm(x[0], w[0], 1e-2);
  };
  for (const int64_t width : {2, 7, 64, 301, 1601}) {
    expect_agreement(op, {normal({between(1, 200), width})}, {normal({width})});
    expect_agreement(op, {operand({between(1, 20), 3, width})}, {normal({width})});
  }
}

TEST_P(OpsTest, AddAndNorm) {
  const Op op = [](const Ops& ops, const Tensors& x, const Weights& w) {
    const auto [sum, normed] = ops.add_and_norm(x[0], x[1], w[0], 1e-2);
    return at::cat({sum, normed.to(at::kFloat)});
  };
  for (const int64_t width : {7, 64, 1601})
    expect_agreement(op, {normal({9, width}), operand({9, width})}, {normal({width})});
}

TEST_P(OpsTest, Rope) {
  for (const int64_t head_dim : {2, 10, 64, 80, 256}) {
    const at::Tensor table = normal({150, head_dim});
    const Op op = [&](const Ops& ops, const Tensors& x, const Weights&) {
      return ops.rope(x[0], table.to(ops.device()));
    };
    for (const int64_t rest : {0, 6}) expect_agreement(op, {operand({150, 3, head_dim + rest})});
  }
}

TEST_P(OpsTest, Glu) {
  for (const Activation activation :
       {Activation::kSilu, Activation::kGeluTanh, Activation::kSigmoid}) {
    const Op op = [&](const Ops& ops, const Tensors& x, const Weights&) {
      return ops.glu(x[0], activation);
    };
    for (const int64_t width : {1, 19, 256, 1601}) {
      for (const double gain : {1, 30}) expect_agreement(op, {operand({90, 2 * width}).mul(gain)});
    }
  }
}

TEST_P(OpsTest, Attention) {
  for (const std::array<int32_t, 5>& shape :
       std::vector<std::array<int32_t, 5>>{{1, 1, 2, 70, 0},
                                           {6, 2, 10, 70, 0},
                                           {6, 2, 16, 70, 0},
                                           {2, 1, 264, 20, 9},
                                           {3, 3, 64, 70, 0},
                                           {4, 1, 80, 70, 0},
                                           {4, 2, 8, 1, 0},
                                           {6, 1, 128, 20, 0},
                                           {4, 2, 16, 150, 37},
                                           {2, 1, 16, 30, 2}}) {
    const auto [heads, kv_heads, head_dim, longest, window] = shape;
    const std::vector<Segment> segments = groups(2, longest);
    const int64_t tokens = segments.back().tokens.end();
    const AttentionShape described{heads, kv_heads, head_dim, window};
    const Tensors sinks(heads == 6 || window > 0 ? 1 : 0, normal({heads}).add(2));
    const Op op = [&](const Ops& ops, const Tensors& x, const Weights& w) {
      return ops.attention({x[0], x[1], x[2]},
                           ops.describe(segments, KeyLocation::kInBatch, described),
                           {1.1 * std::sqrt(head_dim), w.empty() ? kNoWeight : w[0]});
    };
    expect_agreement(op,
                     {operand({tokens, heads, head_dim}), operand({tokens, kv_heads, head_dim}),
                      operand({tokens, kv_heads, head_dim})},
                     sinks, roundings_of_attention());
  }
}

TEST_P(OpsTest, AttentionToAHeldPromptFromManyCompletions) {
  const Span prompt{0, 75};  // all but its last token have keys but no queries
  std::vector<Segment> segments = {{{0, 1}, {}, prompt}};
  for (int member = 0; member < 12; ++member) {
    const int32_t length = between(1, 5);
    segments.push_back(
        {{segments.back().tokens.end(), length}, prompt, {segments.back().own.end(), length}});
  }
  const int64_t tokens = segments.back().tokens.end();
  const int64_t keys = segments.back().own.end();
  const Op op = [&](const Ops& ops, const Tensors& x, const Weights&) {
    return ops.attention({x[0], x[1], x[2]},
                         ops.describe(segments, KeyLocation::kInBatch, {4, 2, 16}), {4});
  };
  expect_agreement(op, {operand({tokens, 4, 16}), operand({keys, 2, 16}), operand({keys, 2, 16})},
                   {}, roundings_of_attention());

  // On a GPU each completion gets a copy of the prompt's keys, but only a few do at a time.
  const Segments described = tuned->describe(segments, KeyLocation::kInBatch, {4, 2, 16});
  EXPECT_EQ(described.parts.size() > 1, on_gpu && precision != Precision::kFp32);
  for (const Segments& part : described.parts)
    EXPECT_LE(std::ssize(part.list) * prompt.length, 4 * keys);
}

TEST_P(OpsTest, CachedAttention) {
  enum Kind : uint8_t { kPlain, kBiasNormsAndPartialRope, kWindowAndWideNorms, kNotForFlash };
  for (const Kind kind : {kPlain, kBiasNormsAndPartialRope, kWindowAndWideNorms, kNotForFlash}) {
    if (kind == kNotForFlash && !on_gpu) continue;
    const bool is_plain = kind == kPlain;
    const bool is_wide = kind == kWindowAndWideNorms;
    const int64_t size = is_plain && on_gpu ? 128 : kind == kNotForFlash ? 18 : head_size(18);
    const int64_t rotated = kind == kBiasNormsAndPartialRope ? 6 : size;
    const AttentionShape shape{6, 2, size, is_wide ? 13 : 0};
    const KeyValues tuned_cache = tuned->make_cache(2001, 2, size);
    const KeyValues reference_cache = reference->make_cache(2001, 2, size);
    const Tensors vectors = {normal({10 * size}), normal({is_wide ? 6 * size : size}),
                             normal({is_wide ? 2 * size : size}), normal({6}).add(2)};
    const auto check = [&](const std::vector<Segment>& segments) {
      const at::Tensor projected = operand({segments.back().tokens.end(), 10 * size});
      const at::Tensor angles = normal({projected.size(0), rotated / 2});
      const auto attend = [&](const Ops& ops, const KeyValues& cache) {
        Weights w(4);  // the last is the sinks
        for (size_t i = 0; i < 4 && !is_plain; ++i) w[i].value = vectors[i].to(ops.device());
        const at::Tensor rotations = at::cat({angles.cos(), angles.sin()}, 1).to(ops.device());
        return ops.cached_attention(
            projected.to(ops.device()),
            {w[0], w[1], w[2], 1e-2, {rotations.mul(0.5), rotations}, 2, size},
            ops.describe(segments, KeyLocation::kInCache, shape), {0.5 * std::sqrt(size), w[3]},
            cache);
      };
      expect_close(attend(*tuned, tuned_cache), attend(*reference, reference_cache),
                   roundings_of_attention());
    };
    const Span prompt{59, 41};
    check({{{0, 41}, {}, prompt}});
    for (int32_t length = 1; length < 20; ++length) {
      check({{{0, 1}, prompt, {3, length}}, {{1, 1}, prompt, {25, length}}});
    }
    // A decoded token, a new prompt and a refilled completion share a pass.
    const Span long_prompt{900, is_plain && on_gpu ? 1101 : 601};
    check({{{0, 1}, prompt, {3, 20}},
           {{1, long_prompt.length}, {}, long_prompt},
           {{1 + long_prompt.length, 7}, long_prompt, {200, 7}}});
    check({{{0, 1}, long_prompt, {200, 8}}, {{1, 1}, {}, {0, 1}}, {{2, 1}, prompt, {25, 20}}});
    // The queries that share this prompt take several tiles.
    std::vector<Segment> many(160);
    for (int32_t row = 0; row < 160; ++row) many[row] = {{row, 1}, prompt, {300 + row, 1}};
    if (is_plain) check(many);
  }
}

TEST(GpuDecoding, FoldsHeadsAndTilesAGroupUnlessAFewLongSequencesGainBySplitting) {
  const auto ops = make_ops(Kernels::kTuned, Precision::kBf16Mixed, gpu::open(0));
  const auto describe = [&](int32_t sequences, int32_t length) {
    std::vector<Segment> list(sequences);
    for (int32_t row = 0; row < sequences; ++row)
      list[row] = {{row, 1}, {row / 8 * 32, 20}, {(1 + row) * length, length}};
    return ops->describe(list, KeyLocation::kInCache, {12, 2, 128});
  };
  EXPECT_EQ(describe(32, 500).folded_heads, 6);
  EXPECT_EQ(describe(256, 4000).folded_heads, 6);
  const Segments few = describe(32, 4000);  // flash attention splits only single queries
  EXPECT_EQ(few.folded_heads * few.max_queries * few.max_prefix_queries, 1);
  const at::Tensor prefix_query_starts = describe(16, 500).index.cpu().narrow(0, 3 * 17L, 4);
  EXPECT_TRUE(prefix_query_starts.equal(at::tensor({0, 48, 96, 96}, at::kInt)));
}

TEST_P(OpsTest, Logprobs) {
  for (const auto [rows, vocab_size] :
       std::vector<std::array<int64_t, 2>>{{1, 2}, {150, 61}, {9, 3301}, {515, 5}, {7, 8301}}) {
    const at::Tensor targets = at::arange(rows).mul(1201).remainder(vocab_size);
    const Op op = [&](const Ops& ops, const Tensors& x, const Weights& w) {
      return ops.logprobs(x[0], w[0], {vocab_size, 0.7}, targets.to(ops.device()));
    };
    expect_agreement(op, {operand({rows, 21})}, {operand({vocab_size + 3, 21}).mul(0.3)});
  }
}

TEST_P(OpsTest, Distribution) {
  const at::Tensor hidden = operand({5, 21});
  const Weight head{operand({9131, 21}).mul(0.5)};
  const Distribution actual =
      tuned->distribution(hidden.to(device), {head.value.to(device)}, {9127, 1.3});
  const Distribution expected = reference->distribution(hidden, head, {9127, 1.3});
  // The logits stay fp32 in every mode.
  EXPECT_TRUE(actual.logprobs.cpu().allclose(expected.logprobs, 0, 1e-5));
  EXPECT_TRUE(on_gpu || actual.probs.allclose(expected.probs, 0, 1e-5));
  EXPECT_TRUE(actual.entropy.cpu().allclose(expected.entropy, 0, 1e-5));
}

TEST_P(OpsTest, TemperatureIsPartOfTheLogprob) {
  // Each logit is the sum of a bf16 value and its remainder.
  const at::Tensor logits = at::tensor({0.5F, 0.3F, 0.2F}).log().unsqueeze(1);
  const at::Tensor high = logits.to(at::kBFloat16).to(at::kFloat);
  const at::Tensor matrix = high.mm(at::eye(1, 2)).add(logits.sub(high).mm(at::eye(1, 2).flip(1)));
  for (const auto& ops : {tuned, reference}) {
    const Weight head{matrix.to(ops->device(), ops->dtype())};
    const at::Tensor hidden = head.value.new_ones({1, 2});
    const at::Tensor first = hidden.new_zeros({1}, at::kLong);
    EXPECT_NEAR(ops->distribution(hidden, head, {3, 0.5}).logprobs[0][0].item<float>(), -0.4187,
                1e-4);
    EXPECT_NEAR(ops->logprobs(hidden, head, {3, 0.5}, first).item<float>(), -0.4187, 1e-4);
    EXPECT_NEAR(ops->logprobs(hidden, head, {3, 1}, first).item<float>(), -0.6931, 1e-4);
  }
}

TEST(Logprobs, NeverHoldAllTheLogits) {
  constexpr int64_t kRows = 2048;
  constexpr int64_t kVocabulary = 12'000;
  const Weight head{at::ones({kVocabulary, 2}), at::ones({kVocabulary, 2})};
  for (const Kernels kernels : {Kernels::kTuned, Kernels::kReference}) {
    const auto ops = make_ops(kernels, Precision::kFp32);
    const at::Tensor hidden = at::ones({kRows, 2}).requires_grad_();
    const int64_t peak = peak_memory(
        [&] { ops->logprobs(hidden, head, {kVocabulary}, at::arange(kRows)).sum().backward(); });
    EXPECT_GT(peak, 0);
    EXPECT_LT(peak, kRows * kVocabulary * 4 / 2);
  }
}

TEST_P(OpsTest, SumOfSquares) {
  for (const int64_t size : {0, 1, 1025, 100'003}) {
    const at::Tensor values = normal({size});
    at::set_num_threads(1);
    const auto alone = tuned->sum_of_squares(values.to(device)).item<double>();
    at::set_num_threads(3);
    EXPECT_EQ(tuned->sum_of_squares(values.to(device)).item<double>(), alone);
    EXPECT_NEAR(alone, reference->sum_of_squares(values).item<double>(), 1e-6 * alone);
  }
}

}  // namespace
}  // namespace cohort::policy
