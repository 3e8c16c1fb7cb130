#include <ATen/ops/_grouped_mm.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/mm.h>
#include <torch/version.h>

#include <algorithm>

#include "policy/gpu.h"
#include "policy/ops/autograd.h"
#include "policy/ops/fp8.h"
#include "policy/ops/gpu/attention.h"
#include "policy/ops/gpu/cached_attention.h"
#include "policy/ops/gpu/delta_net.h"
#include "policy/ops/gpu/experts.h"
#include "policy/ops/gpu/flash.h"
#include "policy/ops/gpu/operands.h"
#include "policy/ops/ops.h"
#include "policy/upload.h"

namespace cohort::policy::gpu {
namespace {

constexpr int64_t kHeadRows = 512;         // rows of logits that forward computes at a time
constexpr int64_t kHeadVocabulary = 8192;  // columns of logits that backward computes at a time

/// Views a tensor as a matrix, with its last dimension as the columns.
Rows flattened_rows(const at::Tensor& tensor) {
  return rows_of(tensor.view({-1, tensor.size(-1)}));
}

int64_t count_chunks(const at::Tensor& flat) { return (flat.numel() + kChunk - 1) / kChunk; }

/// sum += left · right, where only the sum is fp32.
void add_product(at::Tensor sum, const at::Tensor& left, const at::Tensor& right) {
  TORCH_INTERNAL_ASSERT(sum.scalar_type() == at::kFloat && sum.is_contiguous() &&
                        left.scalar_type() == right.scalar_type() &&
                        sum.sizes() == at::IntArrayRef({left.size(0), right.size(1)}));
  at::addmm_out(sum, sum, left, right, at::kFloat);
}

// A quantised matrix is one tensor of bytes, as Weight::packed is: its values, then its scales.

fp8::Operand unpack(const at::Tensor& bytes, int64_t rows, int64_t columns) {
  const int64_t height = fp8::aligned(rows);
  const int64_t size = height * fp8::aligned(columns);
  return {bytes.narrow(0, 0, size).view(at::kFloat8_e4m3fn).view({height, -1}),
          bytes.slice(0, size).view(at::kFloat), rows};
}

at::Tensor quantise(const at::Tensor& matrix) {
  const at::Tensor x = matrix.contiguous();
  const int64_t height = fp8::aligned(x.size(0));
  const int64_t width = fp8::aligned(x.size(1));
  at::Tensor bytes = x.new_empty({height * (width + 4)}, at::kByte);
  const fp8::Operand out = unpack(bytes, x.size(0), x.size(1));
  launch(Quantise{rows_of(x), x.size(0), pointer_to<c10::Float8_e4m3fn>(out.values), width,
                  pointer_to<float>(out.inverse_scales)},
         height, width);
  return bytes;
}

/// Returns left · rightᵀ. With `packed`, only the shape of `right` is read.
at::Tensor product(const at::Tensor& left, const at::Tensor& right, OperandFormat operands,
                   const at::Tensor& packed = {}) {
  if (operands == OperandFormat::kPlain) return left.mm(right.t());
  return fp8::product(
      unpack(quantise(left), left.size(0), left.size(1)),
      unpack(packed.defined() ? packed : quantise(right), right.size(0), right.size(1)));
}

RmsNorm norm_kernel(const at::Tensor& x, const Weight& weight, double eps, const at::Tensor& out) {
  return {flattened_rows(x), row_of(weight.value), static_cast<float>(eps), flattened_rows(out)};
}

Backward norm_backward(const at::Tensor& x, const Weight& weight, double eps) {
  return [=, &weight](const at::Tensor& grad) -> Grads {
    const int64_t width = x.size(-1);
    const at::Tensor dx = x.new_empty(x.sizes());
    const at::Tensor terms = x.new_empty({x.numel() / width, width}, at::kFloat);
    launch(
        RmsNormBackward{flattened_rows(x), pointer_to<float>(weight.value), static_cast<float>(eps),
                        flattened_rows(plain(grad)), flattened_rows(dx), rows_of(terms)},
        terms.size(0), width);
    if (weight.grad.defined()) weight.grad.add_(terms.sum(0));
    return {dx};
  };
}

/// Returns fp32 logits. They include the head's padding rows, since cuBLAS is slow on odd sizes.
at::Tensor logits_of(const at::Tensor& hidden, const at::Tensor& head, const HeadOptions& options) {
  TORCH_INTERNAL_ASSERT(hidden.scalar_type() == head.scalar_type());
  return capped(at::mm(hidden, head.t(), at::kFloat), options);
}

Logits logits_view(const at::Tensor& logits, const HeadOptions& options, int64_t first_id = 0) {
  return {pointer_to<float>(logits), logits.size(1), options.vocab_size - first_id,
          static_cast<float>(1 / options.temperature)};
}

/// Recomputes the logits a range of the vocabulary at a time, so each row of the head is read once.
at::Tensor head_backward(const at::Tensor& grad, const at::Tensor& hidden, const Weight& head,
                         const HeadOptions& options, const at::Tensor& targets,
                         const at::Tensor& log_sums) {
  const at::Tensor hidden_grad = hidden.new_zeros(hidden.sizes(), at::kFloat);
  for (int64_t first = 0; first < options.vocab_size; first += kHeadVocabulary) {
    const auto range = [&](const at::Tensor& all) {
      return all.slice(0, first, first + kHeadVocabulary);
    };
    const at::Tensor logits = logits_of(hidden, range(head.value), options);
    const at::Tensor logits_grad = hidden.new_empty(logits.sizes());
    launch(
        LogitsBackward{logits_view(logits, options, first), first, pointer_to<int64_t>(targets),
                       pointer_to<float>(log_sums), pointer_to<float>(grad), rows_of(logits_grad)},
        logits.size(0), logits.size(1));
    if (options.cap != 0) logits_grad.mul_(logits.div(options.cap).square_().neg_().add_(1));
    add_product(hidden_grad, logits_grad, range(head.value));
    if (head.grad.defined()) add_product(range(head.grad), logits_grad.t(), hidden);
  }
  return hidden_grad;
}

/// LibTorch's grouped matmul needs rows of whole 16 bytes.
bool has_aligned_rows(const Weight& matrices) {
  return matrices.value.size(1) % 8 == 0 && matrices.value.size(2) % 8 == 0;
}

class GpuOps final : public Ops {
 public:
  GpuOps(Precision precision, at::Device device)
      : Ops(precision, device),
        reference_(make_reference_ops(precision, device)),
        capability_(properties(device.index()).capability) {}

  // Before 2.12, LibTorch's FP8 matmul for sm_89 clears its workspace on the default stream. A
  // graph would leave that out, and the matmul can then hang.
  [[nodiscard]] bool supports_cuda_graphs() const override {
    constexpr bool kClearsInStream = TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 12;
    return kClearsInStream || capability_ != 89 || block_operands() != OperandFormat::kFp8;
  }

  [[nodiscard]] at::Tensor pack(const at::Tensor& matrix, OperandFormat operands) const override {
    return operands == OperandFormat::kFp8 ? quantise(matrix) : at::Tensor();
  }

  [[nodiscard]] at::Tensor linear(const at::Tensor& input, const Weight& weight, const Weight& bias,
                                  OperandFormat operands) const override {
    const at::Tensor x = plain(input);
    const auto backward = [=, this, &weight](const at::Tensor& grad) -> Grads {
      if (weight.grad.defined() && operands == OperandFormat::kPlain) {
        add_product(weight.grad, grad.t(), x);
      } else if (weight.grad.defined()) {
        weight.grad.add_(product(grad.t(), x.t(), operands));
      }
      return {product(grad, values_of(weight).t(), operands)};
    };
    const at::Tensor output = product(x, values_of(weight), operands, weight.packed);
    return add_bias(with_backward(output, {input}, backward), bias);  // cuBLAS would round the bias
  }

  [[nodiscard]] at::Tensor add_linear(const at::Tensor& sum, const at::Tensor& input,
                                      const Weight& weight) const override {
    const at::Tensor x = plain(input);
    const at::Tensor output = sum.requires_grad() ? plain(sum).addmm(x, weight.value.t())
                                                  : sum.addmm_(x, weight.value.t());
    return with_backward(output, {sum, input}, [x, &weight](const at::Tensor& grad) -> Grads {
      if (weight.grad.defined()) add_product(weight.grad, grad.t(), x);
      return {grad, grad.mm(weight.value)};
    });
  }

  [[nodiscard]] at::Tensor grouped_linear(const at::Tensor& input, const Weight& weight,
                                          const at::Tensor& ends) const override {
    if (!has_aligned_rows(weight)) return reference_->grouped_linear(input, weight, ends);
    const at::Tensor x = plain(input);
    return with_backward(at::_grouped_mm(x, values_of(weight).mT(), ends), {input},
                         [=, this, &weight](const at::Tensor& grad) -> Grads {
                           const at::Tensor dy = plain(grad);
                           if (weight.grad.defined())
                             weight.grad.add_(at::_grouped_mm(dy.t(), x, ends));
                           return {at::_grouped_mm(dy, values_of(weight), ends)};
                         });
  }

  // Elsewhere LibTorch has no kernel, and calls cuBLAS for each group.
  [[nodiscard]] bool waits_for_groups(const Weight& weight) const override {
    const bool has_kernel = dtype() == at::kBFloat16 && capability_ >= 90 && capability_ < 110;
    return !has_kernel || !has_aligned_rows(weight);
  }

  [[nodiscard]] ExpertChoices choose_experts(const at::Tensor& logits, int64_t active,
                                             bool renormalizes) const override {
    return logits.requires_grad() ? Ops::choose_experts(logits, active, renormalizes)
                                  : gpu::choose_experts(logits, active, renormalizes);
  }

  [[nodiscard]] Routing route(const at::Tensor& chosen, int64_t experts) const override {
    return gpu::route(chosen.contiguous(), experts);
  }

  [[nodiscard]] at::Tensor sum_rows(const at::Tensor& rows, const at::Tensor& places,
                                    const at::Tensor& weights) const override {
    return gpu::sum_rows(rows, places, weights);
  }

  [[nodiscard]] Recurrences describe_recurrences(const std::vector<Segment>& segments,
                                                 KeyLocation keys, int64_t taps) const override {
    if (keys == KeyLocation::kInCache) {
      if (const at::Tensor steps = index_steps(segments, device()); steps.defined())
        return {.steps = steps};
    }
    return Ops::describe_recurrences(segments, keys, taps);
  }

  [[nodiscard]] at::Tensor cached_delta_net(const at::Tensor& projected,
                                            const DeltaNetWeights& weights,
                                            const Recurrences& recurrences,
                                            const RecurrentStates& cache) const override {
    return recurrences.steps.defined()
               ? step_delta_net(projected, weights, recurrences.steps, cache)
               : Ops::cached_delta_net(projected, weights, recurrences, cache);
  }

  [[nodiscard]] at::Tensor rms_norm(const at::Tensor& input, const Weight& weight,
                                    double eps) const override {
    const at::Tensor x = plain(input);
    const at::Tensor output = x.new_empty(x.sizes(), dtype());
    launch(norm_kernel(x, weight, eps, output), x.numel() / x.size(-1), x.size(-1));
    return with_backward(output, {input}, norm_backward(x, weight, eps));
  }

  [[nodiscard]] NormedSum add_and_norm(const at::Tensor& hidden, const at::Tensor& update,
                                       const Weight& weight, double eps) const override {
    const at::Tensor x = hidden.new_empty(hidden.sizes());
    const at::Tensor output = x.new_empty(x.sizes(), dtype());
    launch(AddAndNorm{rows_of(hidden), rows_of(update), norm_kernel(x, weight, eps, output)},
           x.size(0), x.size(1));
    const at::Tensor sum = with_backward(x.detach(), {hidden, update},
                                         [](const at::Tensor& grad) { return Grads{grad, grad}; });
    return {sum, with_backward(output, {sum}, norm_backward(x, weight, eps))};
  }

  [[nodiscard]] at::Tensor rope(const at::Tensor& input,
                                const at::Tensor& rotations) const override {
    const auto rotate = [rotations](const at::Tensor& heads, float direction) {
      at::Tensor output = heads.new_empty(heads.sizes());
      const Rope kernel{tokens_of(heads), static_cast<int32_t>(heads.size(2)), rows_of(rotations),
                        direction, tokens_of(output)};
      launch(kernel, heads.size(0), kernel.x.width);
      return output;
    };
    return with_backward(rotate(input.detach(), 1), {input}, [rotate](const at::Tensor& grad) {
      return Grads{rotate(plain(grad), -1)};
    });
  }

  [[nodiscard]] at::Tensor glu(const at::Tensor& gate_up, Activation activation) const override {
    const at::Tensor x = plain(gate_up);
    const at::Tensor output = x.new_empty({x.size(0), x.size(1) / 2});
    launch(Glu{rows_of(x), activation, rows_of(output)}, x.size(0), output.size(1));
    return with_backward(output, {gate_up}, [x, activation](const at::Tensor& grad) -> Grads {
      const at::Tensor dx = x.new_empty(x.sizes());
      launch(GluBackward{rows_of(x), activation, rows_of(plain(grad)), rows_of(dx)}, x.size(0),
             grad.size(1));
      return {dx};
    });
  }

  [[nodiscard]] Segments describe(std::vector<Segment> list, KeyLocation keys,
                                  const AttentionShape& shape) const override {
    const Segments segments = Ops::describe(std::move(list), keys, shape);
    const bool for_flash = has_flash(shape.head_dim);
    if (keys == KeyLocation::kInCache)
      return describe_in_cache(segments, shape, for_flash, device());
    return for_flash ? describe_in_batch(segments, device()) : segments;
  }

  [[nodiscard]] at::Tensor attention(const Qkv& qkv, const Segments& segments,
                                     const Scoring& scoring) const override {
    if (has_flash(qkv.query.size(2)) && segments.ahead.empty())
      return gpu::attention(qkv, segments, scoring);
    return dtype() == at::kFloat || scoring.sinks.value.defined()
               ? reference_->attention(qkv, segments, scoring)
               : wide_attention(qkv, segments, scoring.divisor);
  }

  [[nodiscard]] KeyValues make_cache(int64_t slots, int64_t kv_heads,
                                     int64_t head_dim) const override {
    return reference_->make_cache(slots, kv_heads, head_dim);
  }

  [[nodiscard]] at::Tensor cached_attention(const at::Tensor& projected, const QkvSteps& steps,
                                            const Segments& segments, const Scoring& scoring,
                                            const KeyValues& cache) const override {
    if (!can_fuse(steps)) {
      return cached_attention(qkv_of(projected, steps).joined(),
                              QkvSteps::none(steps.kv_heads, steps.head_dim), segments, scoring,
                              cache);
    }
    const Qkv qkv{store_keys(projected, steps, segments, cache), cache.keys, cache.values};
    if (!segments.ahead.empty()) return attention(qkv, segments, scoring);
    if (has_flash(steps.head_dim)) return attend_with_flash(qkv, segments, scoring);
    return segments.max_queries == 1 ? decode_without_flash(qkv, segments, scoring)
                                     : attention(qkv, segments, scoring);
  }

  [[nodiscard]] at::Tensor logprobs(const at::Tensor& hidden, const Weight& head,
                                    const HeadOptions& options,
                                    const at::Tensor& targets) const override {
    const at::Tensor x = plain(hidden);
    const at::Tensor output = x.new_empty({x.size(0)}, at::kFloat);
    const at::Tensor log_sums = output.new_empty(output.sizes());
    for (int64_t first = 0; first < x.size(0); first += kHeadRows) {
      const at::Tensor logits =
          logits_of(x.slice(0, first, first + kHeadRows), head.value, options);
      launch(PickLogprobs{logits_view(logits, options), pointer_to<int64_t>(targets) + first,
                          pointer_to<float>(output) + first, pointer_to<float>(log_sums) + first},
             logits.size(0), logits.size(1));
    }
    return with_backward(output, {hidden}, [=, &head](const at::Tensor& grad) -> Grads {
      return {head_backward(plain(grad), x, head, options, targets, log_sums)};
    });
  }

  [[nodiscard]] Distribution distribution(const at::Tensor& hidden, const Weight& head,
                                          const HeadOptions& options) const override {
    const at::Tensor logits = logits_of(plain(hidden), head.value, options);
    const at::Tensor entropy = logits.new_empty({logits.size(0)});
    launch(LogSoftmax{logits_view(logits, options), pointer_to<float>(entropy)}, logits.size(0),
           logits.size(1));
    return {.logprobs = logits.narrow(1, 0, options.vocab_size), .entropy = entropy};
  }

  [[nodiscard]] std::vector<SampledToken> sample(const Distribution& next,
                                                 std::span<const SampleRequest> requests,
                                                 const SamplingFilters& filters) const override {
    // The kernel's requests and results are rows of three doubles.
    const at::Tensor table = at::empty({std::ssize(requests), 3}, at::kDouble);
    std::ranges::transform(requests, static_cast<Sample::Request*>(table.data_ptr()),
                           [](const SampleRequest& request) {
                             return Sample::Request{static_cast<double>(request.row),
                                                    request.quantile, request.temperature_ratio};
                           });
    const at::Tensor inputs = upload(table, device());
    const at::Tensor outputs = inputs.new_empty(inputs.sizes());
    launch(Sample{.logprobs = next.logprobs.const_data_ptr<float>(),
                  .stride = next.logprobs.stride(0),
                  .vocab_size = next.logprobs.size(1),
                  .entropy = pointer_to<float>(next.entropy),
                  .top_k = filters.top_k,
                  .top_p = filters.top_p,
                  .min_p = static_cast<float>(filters.min_p),
                  .requests = reinterpret_cast<Sample::Request*>(pointer_to<double>(inputs)),
                  .results = reinterpret_cast<Sample::Result*>(pointer_to<double>(outputs))},
           inputs.size(0), next.logprobs.size(1));
    const at::Tensor results = outputs.cpu();
    std::vector<SampledToken> tokens;
    for (const auto& [id, logprob, entropy] :
         std::span(static_cast<Sample::Result*>(results.data_ptr()), requests.size())) {
      tokens.push_back(
          {static_cast<int32_t>(id), static_cast<float>(logprob), static_cast<float>(entropy)});
    }
    return tokens;
  }

  [[nodiscard]] at::Tensor sum_of_squares(const at::Tensor& values) const override {
    const at::Tensor sums = values.new_empty({count_chunks(values)}, at::kDouble);
    launch(SumSquares{pointer_to<float>(values), values.numel(), pointer_to<double>(sums)},
           sums.size(0), kChunk);
    return sums.sum();
  }

  [[nodiscard]] at::Tensor adamw(const AdamWTensors& tensors,
                                 const AdamWStep& step) const override {
    const auto& [master, grad, exp_avg, exp_avg_sq, value, dither] = tensors;
    const at::Tensor sums = master.new_empty({count_chunks(master), 4}, at::kFloat);
    launch(AdamW{flattened_rows(master), flattened_rows(grad), flattened_rows(exp_avg),
                 flattened_rows(exp_avg_sq), flattened_rows(value), dither, step.constants(),
                 static_cast<UpdateSums<float>*>(sums.data_ptr())},
           sums.size(0), kChunk);
    return sums.sum(0, /*keepdim=*/false, at::kDouble);
  }

 private:
  [[nodiscard]] at::Tensor widen(const Weight& matrix) const override {
    at::Tensor values = matrix.blocks.new_empty(matrix.value.sizes(), dtype());
    const Rows out = flattened_rows(values);
    launch(Widen{reinterpret_cast<const QuantBlock*>(pointer_to<uint8_t>(matrix.blocks)),
                 matrix.quantization, levels_of(matrix.quantization), out},
           values.numel() / out.width, out.width);
    return values;
  }

  [[nodiscard]] bool has_flash(int64_t head_dim) const { return flash::takes(dtype(), head_dim); }

  std::shared_ptr<const Ops> reference_;
  int capability_;
};

}  // namespace
}  // namespace cohort::policy::gpu

namespace cohort::policy {

std::shared_ptr<const Ops> make_gpu_ops(Precision precision, at::Device device) {
  return std::make_shared<gpu::GpuOps>(precision, device);
}

}  // namespace cohort::policy
