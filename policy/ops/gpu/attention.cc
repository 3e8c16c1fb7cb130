#include "policy/ops/gpu/attention.h"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <ATen/ops/softplus.h>
#include <ATen/ops/tensor.h>

#include <algorithm>
#include <utility>

#include "policy/ops/autograd.h"
#include "policy/ops/gpu/flash.h"
#include "policy/ops/gpu/operands.h"
#include "policy/upload.h"

namespace cohort::policy::gpu {
namespace {

/// Describes the segments of one call of flash attention. Its index has each segment's first query
/// row, counted from the list's, then where each one's gathered keys start, and then the rows to
/// gather: each segment's prefix, and then its own. A prompt in rows 0-1 with completions in rows
/// 2-3 and in row 4 has:
///   query starts: 0 2 4 5    key starts: 0 2 6 9    rows: 0 1, 0 1 2 3, 0 1 4
Segments describe_call(std::vector<Segment> list, int32_t window, at::Device device) {
  Segments call{std::move(list), window};
  std::vector<int32_t> query_starts = {0};
  std::vector<int32_t> key_starts = {0};
  std::vector<int32_t> rows;
  for (const auto& [tokens, prefix, own] : call.list) {
    for (const Span span : {prefix, own}) {
      for (int32_t row = span.begin; row < span.end(); ++row) rows.push_back(row);
    }
    query_starts.push_back(query_starts.back() + tokens.length);
    key_starts.push_back(static_cast<int32_t>(rows.size()));
    call.max_queries = std::max<int64_t>(call.max_queries, tokens.length);
    call.max_keys = std::max<int64_t>(call.max_keys, prefix.length + own.length);
  }
  call.index =
      upload(at::cat({at::tensor(query_starts), at::tensor(key_starts), at::tensor(rows)}), device);
  return call;
}

/// One call of flash attention in training, on a part of the batch.
class TrainingCall {
 public:
  TrainingCall(Qkv qkv, const Segments& part, const Scoring& scoring)
      : qkv_(std::move(qkv)),
        sinks_(&scoring.sinks),
        first_row_(part.list.front().tokens.begin),
        end_row_(part.list.back().tokens.end()) {
    const int64_t starts = std::ssize(part.list) + 1;
    slots_ = part.index.slice(0, 2 * starts);
    sequences_ = {.query_starts = part.index.narrow(0, 0, starts),
                  .key_starts = part.index.narrow(0, starts, starts),
                  // A bound of 1 would choose the kernel for decoding, which has no backward pass.
                  .max_queries = std::max<int64_t>(2, part.max_queries),
                  .max_keys = part.max_keys,
                  .is_causal = true,
                  .window = part.window,
                  .score_divisor = scoring.divisor};
  }

  /// A sink only enlarges the softmax's denominator. Given that and the smaller output, flash
  /// attention's own backward pass is right.
  at::Tensor forward() {
    flash::Attended attended = flash::forward(gathered(), sequences_);
    log_sums_ = attended.log_sums;
    if (!sinks_->value.defined()) return attended.output;
    const at::Tensor excess = sinks_->value.unsqueeze(1).sub(log_sums_);
    log_sums_ = log_sums_.add(at::softplus(excess));
    return attended.output.mul_(excess.neg().sigmoid().t().unsqueeze(2));
  }

  /// Given the whole batch's output and its gradient, returns the gradient of the part's queries.
  /// It adds those of the copies of each key and value to `sums`.
  [[nodiscard]] at::Tensor backward(const at::Tensor& grad, const at::Tensor& output,
                                    const KeyValues& sums) const {
    const auto [query, key, value] =
        flash::backward(own_rows(grad), gathered(), {own_rows(output), log_sums_}, sequences_);
    sums.keys.index_add_(0, slots_, key.to(at::kFloat));
    sums.values.index_add_(0, slots_, value.to(at::kFloat));
    if (sinks_->grad.defined()) {
      const at::Tensor along = own_rows(grad).to(at::kFloat).mul(own_rows(output)).sum(2).t();
      sinks_->grad.sub_(sinks_->value.unsqueeze(1).sub(log_sums_).exp().mul(along).sum(1));
    }
    return query;
  }

 private:
  [[nodiscard]] at::Tensor own_rows(const at::Tensor& all) const {
    return all.slice(0, first_row_, end_row_);
  }
  [[nodiscard]] Qkv gathered() const {
    return {own_rows(qkv_.query), qkv_.key.index_select(0, slots_),
            qkv_.value.index_select(0, slots_)};
  }

  Qkv qkv_;
  const Weight* sinks_;
  int64_t first_row_;
  int64_t end_row_;
  at::Tensor slots_;
  flash::Sequences sequences_;
  at::Tensor log_sums_;
};

at::Tensor joined(const std::vector<at::Tensor>& parts) {
  return parts.size() == 1 ? parts[0] : at::cat(parts);
}

at::Tensor rows_at(const at::Tensor& all, Span span) {
  return all.narrow(0, span.begin, span.length);
}

/// A segment's queries, and a copy of the keys and values that they see.
Qkv seen_by(const Segment& segment, const Segments& segments, const Qkv& all) {
  const auto context = [&](const at::Tensor& slots) {
    return at::cat({rows_at(slots, segment.prefix), rows_at(slots, segments.own_seen_by(segment))});
  };
  return {rows_at(all.query, segment.tokens).detach(), context(all.key), context(all.value)};
}

/// Attention of some tokens of one sequence. The heads that share keys count as further
/// queries, so that those are not copied for each.
at::Tensor attend_masked(const Qkv& qkv, const at::Tensor& mask, double score_divisor) {
  const int64_t tokens = qkv.query.size(0);
  const int64_t sharing = qkv.query.size(1) / qkv.key.size(1);
  const auto by_head = [](const at::Tensor& rows) { return rows.transpose(0, 1).unsqueeze(0); };
  const at::Tensor output = at::scaled_dot_product_attention(
      by_head(qkv.query).reshape({1, qkv.key.size(1), sharing * tokens, -1}), by_head(qkv.key),
      by_head(qkv.value), mask.expand({sharing, -1, -1}).flatten(0, 1), /*dropout_p=*/0,
      /*is_causal=*/false, 1 / score_divisor);
  return output.reshape({qkv.query.size(1), tokens, -1}).transpose(0, 1);
}

}  // namespace

Segments describe_in_batch(Segments segments, at::Device device) {
  constexpr int64_t kMaxCopies = 4;  // of the batch's keys, in one call
  const int64_t max_gathered = kMaxCopies * segments.list.back().own.end();
  std::vector<Segment> part;
  int64_t gathered = 0;
  for (const Segment& segment : segments.list) {
    const int64_t context = segment.prefix.length + segment.own.length;
    if (gathered + context > max_gathered) {
      segments.parts.push_back(describe_call(std::exchange(part, {}), segments.window, device));
      gathered = 0;
    }
    part.push_back(segment);
    gathered += context;
  }
  segments.parts.push_back(describe_call(std::move(part), segments.window, device));
  return segments;
}

at::Tensor attention(const Qkv& qkv, const Segments& segments, const Scoring& scoring) {
  const Qkv x{qkv.query.detach(), qkv.key.detach(), plain(qkv.value)};
  std::vector<TrainingCall> calls;
  std::vector<at::Tensor> outputs;
  outputs.reserve(segments.parts.size());
  for (const Segments& part : segments.parts)
    outputs.push_back(calls.emplace_back(x, part, scoring).forward());
  const at::Tensor output = joined(outputs);
  return with_backward(output.detach(), {qkv.query, qkv.key, qkv.value},
                       [=](const at::Tensor& grad) -> Grads {
                         const at::Tensor whole_grad = grad.contiguous();
                         const KeyValues sums{x.key.new_zeros(x.key.sizes(), at::kFloat),
                                              x.value.new_zeros(x.value.sizes(), at::kFloat)};
                         std::vector<at::Tensor> query_grads;
                         query_grads.reserve(calls.size());
                         for (const TrainingCall& call : calls)
                           query_grads.push_back(call.backward(whole_grad, output, sums));
                         return {joined(query_grads), sums.keys, sums.values};
                       });
}

// Like flash attention, the backward pass computes each part again, so no mask or copy is kept.
at::Tensor wide_attention(const Qkv& qkv, const Segments& segments, double score_divisor) {
  constexpr int32_t kMaxQueries = 512;  // of one call, which bounds its mask
  std::vector<Segment> parts;
  for (const Segment& segment : segments.list) {
    for (int32_t row = segment.tokens.begin; row < segment.tokens.end(); row += kMaxQueries)
      parts.push_back(segment.part({row, std::min(kMaxQueries, segment.tokens.end() - row)}));
  }
  const Qkv x{qkv.query.detach(), qkv.key.detach(), qkv.value.detach()};
  const at::Device device = x.query.device();
  std::vector<at::Tensor> outputs;
  outputs.reserve(parts.size());
  for (const Segment& part : parts)
    outputs.push_back(
        attend_masked(seen_by(part, segments, x), segments.mask_of(part, device), score_divisor));
  return with_backward(
      joined(outputs), {qkv.query, qkv.key, qkv.value}, [=](const at::Tensor& grad) {
        Grads sums;
        for (const at::Tensor& input : {x.query, x.key, x.value})
          sums.push_back(input.new_zeros(input.sizes(), at::kFloat));
        for (const Segment& part : parts) {
          const at::AutoGradMode grad_mode(true);
          const auto [query, key, value] = seen_by(part, segments, x);
          attend_masked({query.requires_grad_(), key.requires_grad_(), value.requires_grad_()},
                        segments.mask_of(part, device), score_divisor)
              .backward(rows_at(grad, part.tokens));
          rows_at(sums[0], part.tokens).copy_(query.grad());
          for (const auto& [sum, own] : {std::pair(sums[1], key.grad()), {sums[2], value.grad()}}) {
            rows_at(sum, part.prefix).add_(own.slice(0, 0, part.prefix.length));
            rows_at(sum, segments.own_seen_by(part)).add_(own.slice(0, part.prefix.length));
          }
        }
        return sums;
      });
}

}  // namespace cohort::policy::gpu
