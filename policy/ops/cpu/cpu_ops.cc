#include "policy/ops/cpu/cpu_ops.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/full.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>

#include <algorithm>

#include "policy/ops/autograd.h"
#include "policy/ops/cpu/adamw.h"
#include "policy/ops/cpu/attention.h"
#include "policy/ops/cpu/delta_net.h"
#include "policy/ops/cpu/matmul.h"
#include "policy/ops/cpu/parallel.h"
#include "policy/ops/cpu/rowwise.h"
#include "policy/ops/fp8.h"
#include "policy/ops/host_sampling.h"

namespace cohort::policy {
namespace {

using cpu::ceil_div;
using cpu::kTile;
using cpu::rowwise;

constexpr int64_t kHeadRows = 72;          // rows of logits that forward computes at a time
constexpr int64_t kHeadVocabulary = 1536;  // columns of logits that backward computes at a time

cpu::Dtype dtype_of(const at::Tensor& tensor) {
  if (tensor.scalar_type() == at::kFloat) return cpu::Dtype::kF32;
  if (tensor.scalar_type() == at::kHalf) return cpu::Dtype::kF16;
  TORCH_INTERNAL_ASSERT(tensor.scalar_type() == at::kBFloat16);
  return cpu::Dtype::kBf16;
}

/// Views a contiguous tensor with its last dimension as the columns.
cpu::Matrix matrix(const at::Tensor& tensor) {
  TORCH_INTERNAL_ASSERT(tensor.is_cpu() && tensor.is_contiguous());
  return {tensor.data_ptr(), dtype_of(tensor), tensor.numel() / tensor.size(-1), tensor.size(-1)};
}

float* floats(const at::Tensor& tensor) {
  return tensor.defined() ? tensor.data_ptr<float>() : nullptr;
}

/// A matrix as one side of a product, which sums along its dimension `depth`.
class MatmulSide {
 public:
  MatmulSide(const at::Tensor& values, int64_t depth,
             OperandFormat operands = OperandFormat::kPlain)
      : values_(operands == OperandFormat::kFp8 ? fp8::rounded(values, depth) : values),
        operand_(depth == 1 ? cpu::rows_of(matrix(values_)) : cpu::columns_of(matrix(values_))) {}

  [[nodiscard]] at::Tensor packed() const {
    at::Tensor words = at::empty({cpu::packed_size(operand_)}, at::kUInt32);
    cpu::pack(operand_, words.data_ptr<uint32_t>());
    return words;
  }

  void times(const at::Tensor& packed_right, const cpu::Product& product) const {
    cpu::matmul(operand_, {packed_right.data_ptr<uint32_t>()}, product);
  }

 private:
  at::Tensor values_;
  cpu::Operand operand_;
};

cpu::QuantizedRows quantized_rows(const Weight& weight) {
  const int64_t columns = weight.value.size(-1);
  return {static_cast<const QuantBlock*>(weight.blocks.const_data_ptr()), weight.quantization,
          weight.value.numel() / columns, columns / QuantBlock::kWeights};
}

at::Tensor widened(const Weight& weight) {
  if (!weight.blocks.defined()) return weight.value;
  at::Tensor values = at::empty(weight.value.sizes(), weight.value.scalar_type());
  rowwise().widen(quantized_rows(weight), matrix(values));
  return values;
}

at::Tensor packed(const Weight& weight, OperandFormat operands = OperandFormat::kPlain) {
  return weight.packed.defined() ? weight.packed
                                 : MatmulSide(widened(weight), 1, operands).packed();
}

/// Writes input · weightᵀ. In bf16 a matrix in four bits is widened a panel at a time, in cache.
void multiply(const at::Tensor& input, const Weight& weight, const cpu::Product& product,
              OperandFormat operands = OperandFormat::kPlain) {
  if (weight.blocks.defined() && input.scalar_type() == at::kBFloat16) {
    cpu::matmul(cpu::rows_of(matrix(input)), {.quantized = quantized_rows(weight)}, product);
  } else {
    MatmulSide(input, 1, operands).times(packed(weight, operands), product);
  }
}

/// For output = input · weightᵀ: writes or adds the input's gradient, and adds the weight's.
void linear_backward(const at::Tensor& grad, const at::Tensor& input, const Weight& weight,
                     const cpu::Product& input_grad,
                     OperandFormat operands = OperandFormat::kPlain) {
  MatmulSide(grad, 1, operands)
      .times(MatmulSide(widened(weight), 0, operands).packed(), input_grad);
  if (weight.grad.defined()) {
    MatmulSide(grad, 0, operands)
        .times(MatmulSide(input, 0, operands).packed(),
               {.out = matrix(weight.grad), .accumulate = true});
  }
}

/// Calls body(group, rows) for each group that has rows. A group's matmuls are small, so each
/// thread takes whole groups if there are enough.
void for_each_group(const at::Tensor& ends, const std::function<void(int64_t, Span)>& body) {
  std::vector<std::pair<int64_t, Span>> groups;
  for (int32_t group = 0, begin = 0; group < ends.numel(); ++group) {
    const int32_t end = ends.const_data_ptr<int32_t>()[group];
    if (end > begin) groups.emplace_back(group, Span{begin, end - begin});
    begin = end;
  }
  const int64_t count = std::ssize(groups);
  cpu::parallel(count, count >= 4L * cpu::thread_count() ? 1 : count,
                [&](int64_t begin, int64_t end) {
                  for (int64_t i = begin; i < end; ++i) body(groups[i].first, groups[i].second);
                });
}

/// One matrix of a stack.
Weight member_of(const Weight& stack, int64_t index) {
  const auto select = [&](const at::Tensor& all) { return all.defined() ? all[index] : all; };
  return {select(stack.value), select(stack.grad), select(stack.packed), select(stack.blocks),
          stack.quantization};
}

at::Tensor rows_in(const at::Tensor& all, Span rows) {
  return all.narrow(0, rows.begin, rows.length);
}

cpu::DeltaTask task_of(const DeltaRule& inputs, const Recurrences& recurrences,
                       const at::Tensor& states) {
  return {matrix(inputs.qkv), matrix(inputs.gates), floats(inputs.rates),
          inputs.key_heads,   states.size(1),       states.size(2),
          states.size(3),     recurrences.list,     floats(states)};
}

void compute_logits(const at::Tensor& hidden, const at::Tensor& packed_head,
                    const HeadOptions& options, const at::Tensor& logits) {
  MatmulSide(hidden, 1).times(packed_head, {matrix(logits)});
  if (options.cap != 0) rowwise().cap_logits(matrix(logits), static_cast<float>(options.cap));
}

float logit_scale(const HeadOptions& options) {
  return static_cast<float>(1 / options.temperature);
}

Distribution head_softmax(const at::Tensor& hidden, const at::Tensor& packed_head,
                          const HeadOptions& options) {
  const int64_t rows = hidden.size(0);
  const at::Tensor logits = at::empty({rows, options.vocab_size}, at::kFloat);
  Distribution result{logits, at::empty_like(logits), at::empty({rows}, at::kFloat),
                      at::empty({rows}, at::kFloat)};
  compute_logits(hidden, packed_head, options, logits);
  rowwise().log_softmax(matrix(logits), logit_scale(options), matrix(result.probs),
                        floats(result.log_sums), floats(result.entropy));
  return result;
}

/// Recomputes the logits a range of the vocabulary at a time, so each row of the head is read once.
at::Tensor head_backward(const at::Tensor& grad, const at::Tensor& hidden, const Weight& head,
                         const HeadOptions& options, const at::Tensor& targets,
                         const at::Tensor& log_sums) {
  const at::Tensor hidden_grad = at::zeros(hidden.sizes(), at::kFloat);
  for (int64_t first = 0; first < options.vocab_size; first += kHeadVocabulary) {
    const int64_t count = std::min(kHeadVocabulary, options.vocab_size - first);
    const Weight range{head.value.narrow(0, first, count),
                       head.grad.defined() ? head.grad.narrow(0, first, count) : at::Tensor()};
    const at::Tensor logits = at::empty({hidden.size(0), count}, at::kFloat);
    const at::Tensor logits_grad = at::empty(logits.sizes(), hidden.options());
    compute_logits(hidden, packed(range), options, logits);
    rowwise().logits_backward(matrix(logits), static_cast<float>(options.cap), logit_scale(options),
                              floats(log_sums), targets.sub(first).data_ptr<int64_t>(),
                              floats(grad), matrix(logits_grad));
    linear_backward(logits_grad, hidden, range, {.out = matrix(hidden_grad), .accumulate = true});
  }
  return hidden_grad;
}

using policy::plain;
Qkv plain(const Qkv& qkv) { return {plain(qkv.query), plain(qkv.key), plain(qkv.value)}; }

cpu::Attention task_of(const Qkv& qkv, const Segments& segments, const Scoring& scoring) {
  return {matrix(qkv.query.flatten(1)),
          qkv.query.size(2),
          qkv.key.size(1),
          segments.list,
          segments.window,
          1 / static_cast<float>(scoring.divisor),
          floats(scoring.sinks.value),
          floats(scoring.sinks.grad),
          segments.ahead};
}

/// Segments that give each row of the keys the slot of the same number.
std::vector<Segment> all_keys(const Qkv& qkv) {
  const auto count = static_cast<int32_t>(qkv.key.size(0));
  std::vector<Segment> tiles;
  for (int32_t first = 0; first < count; first += kTile) {
    const Span rows{first, std::min<int32_t>(kTile, count - first)};
    tiles.push_back({rows, {}, rows});
  }
  return tiles;
}

void write_slots(const cpu::Attention& task, std::span<const Segment> written, const Qkv& qkv) {
  cpu::attention().write_slots(task, written, matrix(qkv.key.flatten(1)), task.keys);
  cpu::attention().write_slots(task, written, matrix(qkv.value.flatten(1)), task.values);
}

/// Stores the keys and values of `written` in the cache, and attends over it.
at::Tensor attend(const Qkv& qkv, cpu::Attention task, const KeyValues& cache,
                  std::span<const Segment> written) {
  task.keys = {.tiles = cache.keys.data_ptr()};
  task.values = {.rows = cache.values.data_ptr()};
  write_slots(task, written, qkv);
  at::Tensor output = at::empty_like(qkv.query);
  cpu::attention().forward(task, matrix(output.flatten(1)));
  return output;
}

KeyValues new_cache(int64_t slots, int64_t kv_heads, int64_t head_dim, at::ScalarType dtype) {
  return {at::zeros({ceil_div(slots, kTile), kv_heads, head_dim, kTile}, dtype),
          at::zeros({slots, kv_heads, ceil_div(head_dim, kTile) * kTile}, dtype)};
}

KeyValues cache_for(const Qkv& qkv) {
  return new_cache(qkv.key.size(0), qkv.key.size(1), qkv.key.size(2), qkv.key.scalar_type());
}

Grads attention_backward(const at::Tensor& grad, const Qkv& qkv, cpu::Attention task) {
  const KeyValues key_layouts = cache_for(qkv);
  const KeyValues value_layouts = cache_for(qkv);
  task.keys = {key_layouts.keys.data_ptr(), key_layouts.values.data_ptr()};
  task.values = {value_layouts.keys.data_ptr(), value_layouts.values.data_ptr()};
  write_slots(task, all_keys(qkv), qkv);

  const at::Tensor query_grad = at::empty_like(qkv.query);
  const at::Tensor by_head = at::zeros(
      {2, task.kv_heads, task.heads() / task.kv_heads, qkv.key.size(0), key_layouts.values.size(2)},
      at::kFloat);
  const auto heads_of = [&](int64_t which) { return by_head[which].view({task.heads(), -1}); };
  cpu::attention().backward(task, matrix(grad.flatten(1)), matrix(query_grad.flatten(1)),
                            matrix(heads_of(0)), matrix(heads_of(1)));
  const at::Tensor sums = by_head.select(2, 0);
  for (int64_t head = 1; head < by_head.size(2); ++head) sums.add_(by_head.select(2, head));
  const at::Tensor grads = sums.narrow(3, 0, task.head_dim).transpose(1, 2);
  return {query_grad, grads[0], grads[1]};
}

class CpuOps final : public Ops {
 public:
  using Ops::Ops;

  [[nodiscard]] at::Tensor pack(const at::Tensor& values, OperandFormat operands) const override {
    if (values.dim() == 2) return packed(Weight{values}, operands);
    const auto side = [&](int64_t index) { return cpu::rows_of(matrix(values[index])); };
    at::Tensor words = at::empty({values.size(0), cpu::packed_size(side(0))}, at::kUInt32);
    for (int64_t i = 0; i < values.size(0); ++i) cpu::pack(side(i), words[i].data_ptr<uint32_t>());
    return words;
  }

  [[nodiscard]] at::Tensor linear(const at::Tensor& input, const Weight& weight, const Weight& bias,
                                  OperandFormat operands) const override {
    TORCH_INTERNAL_ASSERT(input.scalar_type() == dtype() && weight.value.scalar_type() == dtype());
    const at::Tensor output = at::empty({input.size(0), weight.value.size(0)}, dtype());
    multiply(plain(input), weight, {matrix(output), floats(bias.value)}, operands);
    return as_cpu_linear(output, input, weight, bias, operands);
  }

  [[nodiscard]] at::Tensor add_linear(const at::Tensor& sum, const at::Tensor& input,
                                      const Weight& weight) const override {
    const at::Tensor x = plain(input);
    const at::Tensor output = plain(sum);
    MatmulSide(x, 1).times(packed(weight), {.out = matrix(output), .accumulate = true});
    return with_backward(output, {sum, input}, [x, &weight](const at::Tensor& grad) -> Grads {
      const at::Tensor dx = at::empty_like(x);
      linear_backward(plain(grad), x, weight, {matrix(dx)});
      return {grad, dx};
    });
  }

  [[nodiscard]] at::Tensor grouped_linear(const at::Tensor& input, const Weight& weight,
                                          const at::Tensor& ends) const override {
    const at::Tensor x = plain(input);
    const at::Tensor output = at::empty({x.size(0), weight.value.size(1)}, dtype());
    for_each_group(ends, [&](int64_t group, Span rows) {
      multiply(rows_in(x, rows), member_of(weight, group), {matrix(rows_in(output, rows))});
    });
    return as_cpu_grouped_linear(output, input, weight, ends);
  }

  [[nodiscard]] at::Tensor sum_rows(const at::Tensor& rows, const at::Tensor& places,
                                    const at::Tensor& weights) const override {
    const at::Tensor x = plain(rows);
    const at::Tensor w = plain(weights);
    const at::Tensor output = at::empty({w.size(0), x.size(1)}, dtype());
    rowwise().sum_rows(matrix(x), places.const_data_ptr<int64_t>(), matrix(w), matrix(output));
    return with_backward(output, {rows, weights}, [x, w, places](const at::Tensor& grad) {
      Grads grads = {at::empty_like(x), at::empty_like(w)};
      rowwise().sum_rows_backward(matrix(x), places.const_data_ptr<int64_t>(), matrix(w),
                                  matrix(plain(grad)), matrix(grads[0]), matrix(grads[1]));
      return grads;
    });
  }

  [[nodiscard]] at::Tensor convolve(const at::Tensor& rows, const at::Tensor& taps,
                                    const Weight& weight) const override {
    const at::Tensor x = plain(rows);
    const at::Tensor by_tap = weight.value.squeeze(1).t().contiguous();
    const auto task = [=] {
      return cpu::Convolution{matrix(x), taps.const_data_ptr<int64_t>(), matrix(by_tap)};
    };
    const at::Tensor output = at::empty({taps.size(0), x.size(1)}, dtype());
    cpu::delta_net().convolve(task(), matrix(output));
    return with_backward(output, {rows}, [=, &weight](const at::Tensor& grad) -> Grads {
      const at::Tensor dx = at::zeros(x.sizes(), at::kFloat);
      const at::Tensor by_tap_grad = at::zeros_like(by_tap);
      cpu::delta_net().convolve_backward(task(), matrix(plain(grad)), matrix(dx),
                                         matrix(by_tap_grad));
      if (weight.grad.defined()) weight.grad.add_(by_tap_grad.t().unsqueeze(1));
      return {dx};
    });
  }

  [[nodiscard]] at::Tensor delta_rule(const DeltaRule& inputs, const Recurrences& recurrences,
                                      const at::Tensor& states) const override {
    at::Tensor output = at::empty({inputs.qkv.size(0), states.size(1), states.size(3)}, dtype());
    cpu::delta_net().delta_rule(task_of(inputs, recurrences, states), matrix(output.flatten(1)));
    return output;
  }

  [[nodiscard]] DeltaRule delta_rule_backward(const DeltaRule& inputs,
                                              const Recurrences& recurrences,
                                              const at::Tensor& states, const at::Tensor& grad,
                                              const at::Tensor& state_grads) const override {
    DeltaRule grads{at::empty_like(inputs.qkv), at::empty_like(inputs.gates),
                    at::zeros_like(inputs.rates)};
    cpu::delta_net().delta_rule_backward(
        task_of(inputs, recurrences, states), matrix(plain(grad).flatten(1)),
        {matrix(grads.qkv), matrix(grads.gates), floats(grads.rates), floats(state_grads)});
    return grads;
  }

  [[nodiscard]] at::Tensor rms_norm(const at::Tensor& input, const Weight& weight,
                                    double eps) const override {
    const at::Tensor x = plain(input);
    const at::Tensor output = at::empty(x.sizes(), dtype());
    const auto epsilon = static_cast<float>(eps);
    rowwise().rms_norm(matrix(x), floats(weight.value), epsilon, matrix(output));
    return with_backward(output, {input}, [x, &weight, epsilon](const at::Tensor& grad) -> Grads {
      const at::Tensor dx = at::empty_like(x);
      const at::Tensor terms = at::empty(x.sizes(), at::kFloat);
      rowwise().rms_norm_backward(matrix(x), floats(weight.value), epsilon, matrix(plain(grad)),
                                  matrix(dx), matrix(terms));
      if (weight.grad.defined()) rowwise().add_column_sums(matrix(terms), floats(weight.grad));
      return {dx};
    });
  }

  [[nodiscard]] at::Tensor rope(const at::Tensor& input,
                                const at::Tensor& rotations) const override {
    const auto rotate = [rotations](const at::Tensor& heads, float direction) {
      at::Tensor output = at::empty(heads.sizes(), heads.scalar_type());
      rowwise().rope(matrix(plain(heads)), matrix(rotations), direction, matrix(output));
      return output;
    };
    return with_backward(rotate(input, 1), {input},
                         [rotate](const at::Tensor& grad) -> Grads { return {rotate(grad, -1)}; });
  }

  [[nodiscard]] at::Tensor glu(const at::Tensor& gate_up, Activation activation) const override {
    const at::Tensor x = plain(gate_up);
    const at::Tensor output = at::empty({x.size(0), x.size(1) / 2}, dtype());
    rowwise().glu(matrix(x), activation, matrix(output));
    return with_backward(output, {gate_up}, [x, activation](const at::Tensor& grad) -> Grads {
      const at::Tensor dx = at::empty_like(x);
      rowwise().glu_backward(matrix(x), activation, matrix(plain(grad)), matrix(dx));
      return {dx};
    });
  }

  [[nodiscard]] at::Tensor attention(const Qkv& qkv, const Segments& segments,
                                     const Scoring& scoring) const override {
    const Qkv x = plain(qkv);
    return as_cpu_attention(attend(x, task_of(x, segments, scoring), cache_for(x), all_keys(x)),
                            qkv, segments, scoring);
  }

  [[nodiscard]] KeyValues make_cache(int64_t slots, int64_t kv_heads,
                                     int64_t head_dim) const override {
    return new_cache(slots, kv_heads, head_dim, dtype());
  }

  [[nodiscard]] at::Tensor cached_attention(const at::Tensor& projected, const QkvSteps& steps,
                                            const Segments& segments, const Scoring& scoring,
                                            const KeyValues& cache) const override {
    const Qkv x = plain(qkv_of(projected, steps));
    return attend(x, task_of(x, segments, scoring), cache, segments.list);
  }

  [[nodiscard]] at::Tensor logprobs(const at::Tensor& hidden, const Weight& head,
                                    const HeadOptions& options,
                                    const at::Tensor& targets) const override {
    return as_cpu_logprobs({}, hidden, head, options, targets);
  }

  [[nodiscard]] Distribution distribution(const at::Tensor& hidden, const Weight& head,
                                          const HeadOptions& options) const override {
    return head_softmax(plain(hidden), packed(head), options);
  }

  [[nodiscard]] std::vector<SampledToken> sample(const Distribution& next,
                                                 std::span<const SampleRequest> requests,
                                                 const SamplingFilters& filters) const override {
    return sample_on_host(next, requests, filters);
  }

  [[nodiscard]] at::Tensor sum_of_squares(const at::Tensor& values) const override {
    return at::scalar_tensor(rowwise().sum_of_squares(floats(values), values.numel()), at::kDouble);
  }

  [[nodiscard]] at::Tensor adamw(const AdamWTensors& tensors,
                                 const AdamWStep& step) const override {
    const auto& [master, grad, exp_avg, exp_avg_sq, value, dither] = tensors;
    const auto [attempted, lost, moved, visible] = cpu::adamw(
        {matrix(master), matrix(grad), matrix(exp_avg), matrix(exp_avg_sq), matrix(value), dither},
        step);
    return at::tensor({attempted, lost, moved, visible});
  }
};

}  // namespace

at::Tensor as_cpu_linear(const at::Tensor& output, const at::Tensor& input, const Weight& weight,
                         const Weight& bias, OperandFormat operands) {
  const at::Tensor x = plain(input);
  return with_backward(output, {input}, [=, &weight, &bias](const at::Tensor& grad) -> Grads {
    const at::Tensor dy = plain(grad);
    const at::Tensor dx = at::empty_like(x);
    linear_backward(dy, x, weight, {matrix(dx)}, operands);
    if (bias.grad.defined()) rowwise().add_column_sums(matrix(dy), floats(bias.grad));
    return {dx};
  });
}

at::Tensor as_cpu_grouped_linear(const at::Tensor& output, const at::Tensor& input,
                                 const Weight& weight, const at::Tensor& ends) {
  const at::Tensor x = plain(input);
  return with_backward(output, {input}, [x, ends, &weight](const at::Tensor& grad) -> Grads {
    const at::Tensor dy = plain(grad);
    const at::Tensor dx = at::empty_like(x);
    for_each_group(ends, [&](int64_t group, Span rows) {
      linear_backward(rows_in(dy, rows), rows_in(x, rows), member_of(weight, group),
                      {matrix(rows_in(dx, rows))});
    });
    return {dx};
  });
}

at::Tensor as_cpu_attention(const at::Tensor& output, const Qkv& qkv, const Segments& segments,
                            const Scoring& scoring) {
  const Qkv x = plain(qkv);
  return with_backward(output, {qkv.query, qkv.key, qkv.value},
                       [x, segments, scoring](const at::Tensor& grad) {
                         return attention_backward(plain(grad), x, task_of(x, segments, scoring));
                       });
}

at::Tensor as_cpu_logprobs(const KnownLogprobs& known, const at::Tensor& hidden, const Weight& head,
                           const HeadOptions& options, const at::Tensor& targets) {
  const at::Tensor x = plain(hidden);
  const auto copy_of = [&](const at::Tensor& given) {
    return given.defined() ? given.clone() : at::full({x.size(0)}, NAN, at::kFloat);
  };
  const at::Tensor output = copy_of(known.logprobs);
  const at::Tensor log_sums = copy_of(known.log_sums);
  if (const at::Tensor missing = log_sums.isnan().nonzero().flatten(); missing.numel() > 0) {
    const at::Tensor packed_head = packed(head);
    for (const at::Tensor& rows : missing.split(kHeadRows)) {
      const Distribution next = head_softmax(x.index_select(0, rows), packed_head, options);
      output.index_copy_(
          0, rows, next.logprobs.gather(1, targets.index_select(0, rows).unsqueeze(1)).flatten());
      log_sums.index_copy_(0, rows, next.log_sums);
    }
  }
  return with_backward(output, {hidden}, [=, &head](const at::Tensor& grad) -> Grads {
    return {head_backward(plain(grad), x, head, options, targets, log_sums)};
  });
}

std::shared_ptr<const Ops> make_cpu_ops(Precision precision) {
  return std::make_shared<CpuOps>(precision, at::kCPU);
}

}  // namespace cohort::policy
