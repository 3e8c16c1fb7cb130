#include <ATen/TensorOperators.h>
#include <ATen/autocast_mode.h>
#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/stack.h>

#include <cmath>
#include <limits>
#include <span>

#include "policy/ops/autograd.h"
#include "policy/ops/fp8.h"
#include "policy/ops/host_sampling.h"
#include "policy/ops/ops.h"
#include "policy/rounding.h"

namespace cohort::policy {
namespace {

constexpr int64_t kHeadChunk = 128;  // rows

class AutocastGuard {
 public:
  AutocastGuard(at::DeviceType device, at::ScalarType dtype)
      : device_(device),
        was_enabled_(at::autocast::is_autocast_enabled(device)),
        previous_dtype_(at::autocast::get_autocast_dtype(device)) {
    at::autocast::set_autocast_enabled(device, dtype != at::kFloat);
    at::autocast::set_autocast_dtype(device, dtype);
  }
  AutocastGuard(const AutocastGuard&) = delete;
  AutocastGuard& operator=(const AutocastGuard&) = delete;
  ~AutocastGuard() {
    at::autocast::clear_cache();  // a cached cast would outlive the next update
    at::autocast::set_autocast_enabled(device_, was_enabled_);
    at::autocast::set_autocast_dtype(device_, previous_dtype_);
  }

 private:
  at::DeviceType device_;
  bool was_enabled_;
  at::ScalarType previous_dtype_;
};

/// Returns left · rightᵀ.
at::Tensor product(const at::Tensor& left, const at::Tensor& right, OperandFormat operands) {
  if (operands == OperandFormat::kFp8) return fp8::product(left, right);
  const AutocastGuard autocast(left.device().type(), right.scalar_type());
  return at::linear(left, right);
}

at::Tensor rows_of(const at::Tensor& tensor, Span span) {
  return tensor.narrow(0, span.begin, span.length);
}

at::Tensor attend(const at::Tensor& query, const KeyValues& context, const Segments& segments,
                  const Scoring& scoring) {
  const int64_t group = query.size(1) / context.keys.size(1);
  const at::Tensor sinks =
      scoring.sinks.value.defined() ? tracked(scoring.sinks, query) : at::Tensor();
  std::vector<at::Tensor> outputs;
  for (const Segment& segment : segments.list) {
    const auto seen = [&](const at::Tensor& slots) {  // [heads, context, head_dim]
      const at::Tensor both =
          at::cat({rows_of(slots, segment.prefix), rows_of(slots, segments.own_seen_by(segment))});
      return both.to(at::kFloat).repeat_interleave(group, 1).transpose(0, 1);
    };
    const at::Tensor queries = rows_of(query, segment.tokens).to(at::kFloat).transpose(0, 1);
    const at::Tensor scores = queries.matmul(seen(context.keys).mT()) / scoring.divisor;
    const at::Tensor hidden = segments.mask_of(segment, query.device()).logical_not();
    at::Tensor logits = scores.masked_fill(hidden, -std::numeric_limits<float>::infinity());
    if (sinks.defined())
      logits = at::cat({logits, sinks.view({-1, 1, 1}).expand({-1, scores.size(1), 1})}, 2);
    const at::Tensor probs = logits.softmax(-1).narrow(2, 0, scores.size(2));
    outputs.push_back(probs.matmul(seen(context.values)).transpose(0, 1));
  }
  return at::cat(outputs).to(query.scalar_type());
}

at::Tensor widened_head(const Weight& head, const HeadOptions& options) {
  return head.value.narrow(0, 0, options.vocab_size).to(at::kFloat);
}

/// The LM head's log-probs in fp32. It avoids autocast, which would round the logits.
at::Tensor log_softmax(const at::Tensor& hidden, const at::Tensor& head,
                       const HeadOptions& options) {
  return (capped(at::linear(hidden.to(at::kFloat), head), options) / options.temperature)
      .log_softmax(-1);
}

class ReferenceOps final : public Ops {
 public:
  using Ops::Ops;

  [[nodiscard]] at::Tensor pack(const at::Tensor& /*matrix*/,
                                OperandFormat /*operands*/) const override {
    return {};
  }

  [[nodiscard]] at::Tensor linear(const at::Tensor& input, const Weight& weight, const Weight& bias,
                                  OperandFormat operands) const override {
    // Autograd's own backward would hold on to a matrix that sharding releases.
    const at::Tensor x = input.detach();
    const auto backward = [this, x, &weight, operands](const at::Tensor& grad) {
      if (weight.grad.defined()) weight.grad.add_(product(grad.t(), x.t(), operands));
      return Grads{product(grad, values_of(weight).t(), operands)};
    };
    const at::Tensor output =
        with_backward(product(x, values_of(weight), operands), {input}, backward);
    // The bias is added separately, since autocast would round the bias.
    return bias.value.defined() ? (output + tracked(bias, input)).to(dtype()) : output;
  }

  [[nodiscard]] at::Tensor grouped_linear(const at::Tensor& input, const Weight& weight,
                                          const at::Tensor& ends) const override {
    const at::Tensor borders = ends.slice(0, 0, -1).cpu().to(at::kLong);
    const auto each_times = [borders](const at::Tensor& rows, const at::Tensor& matrices) {
      std::vector<at::Tensor> groups = rows.tensor_split(borders);
      for (int64_t i = 0; i < std::ssize(groups); ++i)
        groups[i] = product(groups[i], matrices[i], OperandFormat::kPlain);
      return at::cat(groups);
    };
    const at::Tensor x = input.detach();
    return with_backward(
        each_times(x, values_of(weight)), {input}, [=, this, &weight](const at::Tensor& grad) {
          const auto grads = grad.tensor_split(borders);
          const auto inputs = x.tensor_split(borders);
          for (int64_t i = 0; weight.grad.defined() && i < std::ssize(grads); ++i)
            weight.grad[i].add_(product(grads[i].t(), inputs[i].t(), OperandFormat::kPlain));
          return Grads{each_times(grad, values_of(weight).mT())};
        });
  }

  [[nodiscard]] at::Tensor rms_norm(const at::Tensor& input, const Weight& weight,
                                    double eps) const override {
    const at::Tensor wide = input.to(at::kFloat);
    const at::Tensor scale = (wide.square().mean(-1, /*keepdim=*/true) + eps).rsqrt();
    return (wide * scale * tracked(weight, input)).to(dtype());
  }

  [[nodiscard]] at::Tensor rope(const at::Tensor& input,
                                const at::Tensor& rotations) const override {
    const at::Tensor wide = input.to(at::kFloat);
    const auto halves = wide.slice(-1, 0, rotations.size(1)).chunk(2, -1);
    const auto cos_sin = rotations.unsqueeze(1).chunk(2, -1);
    return at::cat(
               {halves[0] * cos_sin[0] - halves[1] * cos_sin[1],
                halves[1] * cos_sin[0] + halves[0] * cos_sin[1], wide.slice(-1, rotations.size(1))},
               -1)
        .to(dtype());
  }

  [[nodiscard]] at::Tensor glu(const at::Tensor& gate_up, Activation activation) const override {
    const auto halves = gate_up.to(at::kFloat).chunk(2, -1);
    if (activation == Activation::kSigmoid) return (halves[0].sigmoid() * halves[1]).to(dtype());
    const at::Tensor gate =
        activation == Activation::kSilu ? at::silu(halves[0]) : at::gelu(halves[0], "tanh");
    return (gate * halves[1]).to(dtype());
  }

  [[nodiscard]] at::Tensor attention(const Qkv& qkv, const Segments& segments,
                                     const Scoring& scoring) const override {
    return attend(qkv.query, {qkv.key.to(at::kFloat), qkv.value.to(at::kFloat)}, segments, scoring);
  }

  [[nodiscard]] KeyValues make_cache(int64_t slots, int64_t kv_heads,
                                     int64_t head_dim) const override {
    const auto options = at::device(device()).dtype(dtype());
    return {at::empty({slots, kv_heads, head_dim}, options),
            at::empty({slots, kv_heads, head_dim}, options)};
  }

  [[nodiscard]] at::Tensor cached_attention(const at::Tensor& projected, const QkvSteps& steps,
                                            const Segments& segments, const Scoring& scoring,
                                            const KeyValues& cache) const override {
    const Qkv qkv = qkv_of(projected, steps);
    for (const Segment& segment : segments.list) {
      const Span slots{segment.first_slot(), segment.tokens.length};
      rows_of(cache.keys, slots).copy_(rows_of(qkv.key, segment.tokens));
      rows_of(cache.values, slots).copy_(rows_of(qkv.value, segment.tokens));
    }
    return attend(qkv.query, cache, segments, scoring);
  }

  [[nodiscard]] at::Tensor logprobs(const at::Tensor& hidden, const Weight& head,
                                    const HeadOptions& options,
                                    const at::Tensor& targets) const override {
    const auto chunks = hidden.detach().split(kHeadChunk);
    const auto chosen = targets.unsqueeze(1).split(kHeadChunk);
    const at::Tensor matrix = widened_head(head, options);
    std::vector<at::Tensor> picked;
    picked.reserve(chunks.size());
    for (size_t i = 0; i < chunks.size(); ++i) {
      picked.push_back(log_softmax(chunks[i], matrix, options).gather(1, chosen[i]));
    }
    // Autograd would keep every chunk's logits, so each chunk is recomputed in its turn.
    const auto backward = [=, &head](const at::Tensor& grad) -> Grads {
      const c10::AutoGradMode grad_mode(true);
      const at::Tensor matrix = widened_head(head, options).detach().requires_grad_();
      const auto grads = grad.unsqueeze(1).split(kHeadChunk);
      std::vector<at::Tensor> hidden_grads;
      for (size_t i = 0; i < chunks.size(); ++i) {
        const at::Tensor chunk = chunks[i].detach().requires_grad_();
        log_softmax(chunk, matrix, options).gather(1, chosen[i]).backward(grads[i]);
        hidden_grads.push_back(chunk.grad());
      }
      if (head.grad.defined()) head.grad.narrow(0, 0, options.vocab_size).add_(matrix.grad());
      return {at::cat(hidden_grads)};
    };
    return with_backward(at::cat(picked).squeeze(1), {hidden}, backward);
  }

  [[nodiscard]] Distribution distribution(const at::Tensor& hidden, const Weight& head,
                                          const HeadOptions& options) const override {
    const at::Tensor logprobs = log_softmax(hidden, widened_head(head, options), options);
    const at::Tensor probs = logprobs.exp();
    // Not special_entr, which CUDA compiles at run time with a library that may be missing.
    return {logprobs, probs, -(probs * logprobs).masked_fill(probs == 0, 0).sum(-1)};
  }

  [[nodiscard]] std::vector<SampledToken> sample(const Distribution& next,
                                                 std::span<const SampleRequest> requests,
                                                 const SamplingFilters& filters) const override {
    return sample_on_host({next.logprobs.cpu(), next.probs.cpu(), next.entropy.cpu()}, requests,
                          filters);
  }

  [[nodiscard]] at::Tensor sum_of_squares(const at::Tensor& values) const override {
    return values.to(at::kDouble).square().sum();
  }

  [[nodiscard]] at::Tensor adamw(const AdamWTensors& tensors,
                                 const AdamWStep& step) const override {
    const auto& [master, grad, exp_avg, exp_avg_sq, value, dither] = tensors;
    const at::Tensor before = master.clone();
    const at::Tensor old_value = value.clone();
    at::_fused_adamw_(master, grad * step.grad_scale, exp_avg, exp_avg_sq, {},
                      at::scalar_tensor(step.number, master.options().dtype(at::kFloat)),
                      step.learning_rate, step.beta1, step.beta2, step.weight_decay, step.eps,
                      /*amsgrad=*/false, /*maximize=*/false);
    round_masters(master, dither, value);
    if (step.learning_rate == 0) return master.new_zeros({4}, at::kDouble);
    const at::Tensor attempted =
        step.weight_decay == 0 ? exp_avg != 0 : (exp_avg != 0) | (before != 0);
    const at::Tensor movement = master.to(at::kDouble) - before;
    return at::stack({attempted.sum(at::kDouble), (attempted & (master == before)).sum(at::kDouble),
                      movement.square().sum(),
                      ((value.to(at::kDouble) - old_value) * movement).sum()});
  }
};

}  // namespace

std::shared_ptr<const Ops> make_reference_ops(Precision precision, at::Device device) {
  return std::make_shared<ReferenceOps>(precision, device);
}

}  // namespace cohort::policy
