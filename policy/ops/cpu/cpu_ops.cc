#include "policy/ops/cpu/cpu_ops.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <array>

#include "policy/ops/autograd.h"
#include "policy/ops/cpu/adamw.h"
#include "policy/ops/cpu/attention.h"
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
    cpu::matmul(operand_, packed_right.data_ptr<uint32_t>(), product);
  }

 private:
  at::Tensor values_;
  cpu::Operand operand_;
};

at::Tensor packed(const Weight& weight, OperandFormat operands = OperandFormat::kPlain) {
  return weight.packed.defined() ? weight.packed : MatmulSide(weight.value, 1, operands).packed();
}

/// For output = input · weightᵀ: writes or adds the input's gradient, and adds the weight's.
void linear_backward(const at::Tensor& grad, const at::Tensor& input, const Weight& weight,
                     const cpu::Product& input_grad,
                     OperandFormat operands = OperandFormat::kPlain) {
  MatmulSide(grad, 1, operands).times(MatmulSide(weight.value, 0, operands).packed(), input_grad);
  if (weight.grad.defined()) {
    MatmulSide(grad, 0, operands)
        .times(MatmulSide(input, 0, operands).packed(),
               {.out = matrix(weight.grad), .accumulate = true});
  }
}

struct Softmax {
  Distribution distribution;
  at::Tensor log_sums;  // [rows]
};

float logit_scale(const HeadOptions& options) {
  return static_cast<float>(1 / options.temperature);
}

Softmax head_softmax(const at::Tensor& hidden, const at::Tensor& packed_head,
                     const HeadOptions& options) {
  const int64_t rows = hidden.size(0);
  const at::Tensor logits = at::empty({rows, options.vocab_size}, at::kFloat);
  const Softmax result{{logits, at::empty_like(logits), at::empty({rows}, at::kFloat)},
                       at::empty({rows}, at::kFloat)};
  MatmulSide(hidden, 1).times(packed_head, {matrix(logits)});
  rowwise().log_softmax(matrix(logits), logit_scale(options), matrix(result.distribution.probs),
                        floats(result.log_sums), floats(result.distribution.entropy));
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
    MatmulSide(hidden, 1).times(packed(range), {matrix(logits)});
    rowwise().logits_backward(matrix(logits), logit_scale(options), floats(log_sums),
                              targets.sub(first).data_ptr<int64_t>(), floats(grad),
                              matrix(logits_grad));
    linear_backward(logits_grad, hidden, range, {.out = matrix(hidden_grad), .accumulate = true});
  }
  return hidden_grad;
}

cpu::Attention task_of(const Qkv& qkv, const Segments& segments, double score_divisor) {
  return {matrix(qkv.query.flatten(1)),
          qkv.query.size(2),
          qkv.key.size(1),
          segments.list,
          segments.window,
          1 / static_cast<float>(score_divisor)};
}

/// One segment that gives each row of the keys the slot of the same number.
std::array<Segment, 1> all_keys(const Qkv& qkv) {
  const Span rows{0, static_cast<int32_t>(qkv.key.size(0))};
  return {Segment{rows, {}, rows}};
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

class CpuOps final : public Ops {
 public:
  using Ops::Ops;

  [[nodiscard]] at::Tensor pack(const at::Tensor& values, OperandFormat operands) const override {
    return packed(Weight{values}, operands);
  }

  [[nodiscard]] at::Tensor linear(const at::Tensor& input, const Weight& weight, const Weight& bias,
                                  OperandFormat operands) const override {
    TORCH_INTERNAL_ASSERT(input.scalar_type() == dtype() && weight.value.scalar_type() == dtype());
    const at::Tensor x = plain(input);
    const at::Tensor output = at::empty({x.size(0), weight.value.size(0)}, dtype());
    MatmulSide(x, 1, operands)
        .times(packed(weight, operands), {matrix(output), floats(bias.value)});
    return with_backward(output, {input}, [=, &weight, &bias](const at::Tensor& grad) -> Grads {
      const at::Tensor dy = plain(grad);
      const at::Tensor dx = at::empty_like(x);
      linear_backward(dy, x, weight, {matrix(dx)}, operands);
      if (bias.grad.defined()) rowwise().add_column_sums(matrix(dy), floats(bias.grad));
      return {dx};
    });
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
                                     double score_divisor) const override {
    const Qkv x{plain(qkv.query), plain(qkv.key), plain(qkv.value)};
    return with_backward(attend(x, task_of(x, segments, score_divisor), cache_for(x), all_keys(x)),
                         {qkv.query, qkv.key, qkv.value},
                         [this, x, segments, score_divisor](const at::Tensor& grad) {
                           return attention_backward(plain(grad), x,
                                                     task_of(x, segments, score_divisor));
                         });
  }

  [[nodiscard]] KeyValues make_cache(int64_t slots, int64_t kv_heads,
                                     int64_t head_dim) const override {
    return {at::zeros({ceil_div(slots, kTile), kv_heads, head_dim, kTile}, dtype()),
            at::zeros({slots, kv_heads, ceil_div(head_dim, kTile) * kTile}, dtype())};
  }

  [[nodiscard]] at::Tensor cached_attention(const at::Tensor& projected, const QkvSteps& steps,
                                            const Segments& segments, double score_divisor,
                                            const KeyValues& cache) const override {
    const Qkv qkv = qkv_of(projected, steps);
    const Qkv x{plain(qkv.query), plain(qkv.key), plain(qkv.value)};
    return attend(x, task_of(x, segments, score_divisor), cache, segments.list);
  }

  [[nodiscard]] at::Tensor logprobs(const at::Tensor& hidden, const Weight& head,
                                    const HeadOptions& options,
                                    const at::Tensor& targets) const override {
    const at::Tensor x = plain(hidden);
    const at::Tensor packed_head = packed(head);
    const at::Tensor output = at::empty({x.size(0)}, at::kFloat);
    const at::Tensor log_sums = at::empty_like(output);
    for (int64_t first = 0; first < x.size(0); first += kHeadRows) {
      const auto chunk = [&](const at::Tensor& all) {
        return all.slice(0, first, first + kHeadRows);
      };
      const Softmax softmax = head_softmax(chunk(x), packed_head, options);
      chunk(output).copy_(
          softmax.distribution.logprobs.gather(1, chunk(targets).unsqueeze(1)).squeeze(1));
      chunk(log_sums).copy_(softmax.log_sums);
    }
    return with_backward(output, {hidden}, [=, &head](const at::Tensor& grad) -> Grads {
      return {head_backward(plain(grad), x, head, options, targets, log_sums)};
    });
  }

  [[nodiscard]] Distribution distribution(const at::Tensor& hidden, const Weight& head,
                                          const HeadOptions& options) const override {
    return head_softmax(plain(hidden), packed(head), options).distribution;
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

 private:
  [[nodiscard]] KeyValues cache_for(const Qkv& qkv) const {
    return make_cache(qkv.key.size(0), qkv.key.size(1), qkv.key.size(2));
  }

  [[nodiscard]] Grads attention_backward(const at::Tensor& grad, const Qkv& qkv,
                                         cpu::Attention task) const {
    const KeyValues key_layouts = cache_for(qkv);
    const KeyValues value_layouts = cache_for(qkv);
    task.keys = {key_layouts.keys.data_ptr(), key_layouts.values.data_ptr()};
    task.values = {value_layouts.keys.data_ptr(), value_layouts.values.data_ptr()};
    write_slots(task, all_keys(qkv), qkv);

    const at::Tensor query_grad = at::empty_like(qkv.query);
    const at::Tensor by_head = at::zeros({2, task.kv_heads, task.heads() / task.kv_heads,
                                          qkv.key.size(0), key_layouts.values.size(2)},
                                         at::kFloat);
    const auto heads_of = [&](int64_t which) { return by_head[which].view({task.heads(), -1}); };
    cpu::attention().backward(task, matrix(grad.flatten(1)), matrix(query_grad.flatten(1)),
                              matrix(heads_of(0)), matrix(heads_of(1)));
    const at::Tensor sums = by_head.select(2, 0);
    for (int64_t head = 1; head < by_head.size(2); ++head) sums.add_(by_head.select(2, head));
    const at::Tensor grads = sums.narrow(3, 0, task.head_dim).transpose(1, 2);
    return {query_grad, grads[0], grads[1]};
  }
};

}  // namespace

std::shared_ptr<const Ops> make_cpu_ops(Precision precision) {
  return std::make_shared<CpuOps>(precision, at::kCPU);
}

}  // namespace cohort::policy
