#include "policy/ops/ops.h"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/add.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/ones.h>

#include "policy/ops/autograd.h"
#include "policy/ops/quantized.h"
#include "policy/upload.h"

namespace cohort::policy {

at::Tensor Qkv::joined() const { return at::cat({query, key, value}, 1).flatten(1); }

at::Tensor Segments::mask_of(const Segment& segment, at::Device device) const {
  const auto [row, tokens] = segment.tokens;
  const int32_t first = segment.first_position();
  const int64_t keys = segment.prefix.length + own_seen_by(segment).length;
  at::Tensor mask;
  if (ahead.empty()) {
    mask = at::ones({tokens, keys}, at::device(device).dtype(at::kBool)).tril(first);
  } else {
    const at::Tensor places = at::arange(keys, at::device(device));
    const at::Tensor more = index_tensor(std::span(ahead).subspan(row, tokens), device);
    mask = places.le(places.narrow(0, first, tokens).add(more).unsqueeze(1));
  }
  return window > 0 ? mask.triu(first + 1 - window) : mask;
}

at::Tensor Ops::widen(const Weight& matrix) const {
  return weights_of(matrix.blocks, matrix.quantization).to(dtype()).view(matrix.value.sizes());
}

NormedSum Ops::add_and_norm(const at::Tensor& hidden, const at::Tensor& update,
                            const Weight& weight, double eps) const {
  const at::Tensor sum = hidden.add(update);
  return {sum, rms_norm(sum, weight, eps)};
}

Qkv Ops::qkv_of(const at::Tensor& projected, const QkvSteps& steps) const {
  const at::Tensor all =
      add_bias(projected, steps.bias).view({projected.size(0), -1, steps.head_dim});
  const auto parts =
      all.split_with_sizes({all.size(1) - (2 * steps.kv_heads), steps.kv_heads, steps.kv_heads}, 1);
  const auto normed = [&](const at::Tensor& heads, const Weight& norm) {
    if (!norm.value.defined()) return heads;
    return rms_norm(heads.view({heads.size(0), -1, norm.value.numel()}), norm, steps.eps)
        .view(heads.sizes());
  };
  const auto rotated = [&](const at::Tensor& heads, const at::Tensor& rotations) {
    return rotations.defined() && heads.numel() > 0 ? rope(heads, rotations) : heads;
  };
  return {rotated(normed(parts[0], steps.query_norm), steps.rotations.query),
          rotated(normed(parts[1], steps.key_norm), steps.rotations.key), parts[2]};
}

// The entropy H changes with a logit by −p (log p + H) / temperature.
at::Tensor Ops::entropies(const at::Tensor& hidden, const Weight& head,
                          const HeadOptions& options) const {
  constexpr int64_t kRows = 128;
  const std::vector<at::Tensor> chunks = plain(hidden).split(kRows);
  std::vector<at::Tensor> results;
  results.reserve(chunks.size());
  for (const at::Tensor& chunk : chunks)
    results.push_back(distribution(chunk, head, options).entropy);
  const auto backward = [=, this, &head](const at::Tensor& grad) -> Grads {
    const std::vector<at::Tensor> grads = grad.div(-options.temperature).unsqueeze(1).split(kRows);
    std::vector<at::Tensor> hidden_grads;
    for (size_t i = 0; i < chunks.size(); ++i) {
      const Distribution next = distribution(chunks[i], head, options);
      const at::Tensor logits_grad =
          next.logprobs.add(next.entropy.unsqueeze(1)).mul_(next.logprobs.exp()).mul_(grads[i]);
      const at::AutoGradMode grad_mode(true);
      const at::Tensor input = chunks[i].detach().requires_grad_();
      const at::Tensor logits = capped(linear(input, head, kNoWeight, OperandFormat::kPlain)
                                           .narrow(1, 0, options.vocab_size)
                                           .to(at::kFloat),
                                       options);
      logits.backward(logits_grad);
      hidden_grads.push_back(input.grad());
    }
    return {at::cat(hidden_grads)};
  };
  return with_backward(at::cat(results), {hidden}, backward);
}

Segments Ops::describe(std::vector<Segment> list, KeyLocation /*keys*/,
                       const AttentionShape& shape) const {
  for (Segment& segment : list) segment = segment.within(shape.window);
  return {std::move(list), shape.window};
}

at::Tensor add_bias(const at::Tensor& rows, const Weight& bias) {
  if (!bias.value.defined()) return rows;
  at::Tensor sums = rows.new_empty(rows.sizes());
  at::add_out(sums, rows.detach(), bias.value);
  return with_backward(sums, {rows}, [&bias](const at::Tensor& grad) -> Grads {
    if (bias.grad.defined()) bias.grad.add_(grad.sum(0, /*keepdim=*/false, at::kFloat));
    return {grad};
  });
}

at::Tensor tracked(const Weight& weight, const at::Tensor& input) {
  return with_backward(weight.value.detach(), {input}, [&weight](const at::Tensor& grad) {
    if (weight.grad.defined()) weight.grad.add_(grad);
    return Grads(1);
  });
}

at::Tensor capped(const at::Tensor& logits, const HeadOptions& options) {
  return options.cap == 0 ? logits : logits.div(options.cap).tanh().mul(options.cap);
}

std::shared_ptr<const Ops> make_ops(Kernels kernels, Precision precision, at::Device device) {
  if (kernels == Kernels::kReference) return make_reference_ops(precision, device);
  return device.is_cpu() ? make_cpu_ops(precision) : make_gpu_ops(precision, device);
}

}  // namespace cohort::policy
