#include "policy/ops/gpu/attention.h"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <ATen/ops/tensor.h>

#include <algorithm>
#include <bit>
#include <utility>

#include "policy/gpu.h"
#include "policy/ops/autograd.h"
#include "policy/ops/gpu/flash.h"
#include "policy/ops/gpu/operands.h"
#include "policy/upload.h"

namespace cohort::policy::gpu {
namespace {

/// Reads Segments::index. All that attention needs to know about a batch is in that one int32
/// tensor, so that it takes one upload, and a CUDA graph gets a new batch with one copy. It holds
/// some columns, each with an entry for every segment and one more, and then a list of slots.
/// Column 0 is each segment's first query row, counted from the list's (flash's cu_seqlens_q).
///
/// With keys in the batch, the list names the rows that each segment attends to: its prefix, then
/// its own. Gathering them gives every segment contiguous keys, and column 1 says where those
/// start. A prompt in rows 0-1 with completions in rows 2-3 and in row 4 has:
///   column 0: 0 2 4 5    column 1: 0 2 6 9    list: 0 1, 0 1 2 3, 0 1 4
///
/// With keys in the cache, columns 1 and 2 are the start and length of each segment's own slots,
/// and columns 3 and 4 those of its prefix. The list says where each token's key and value go.
class Index {
 public:
  explicit Index(const Segments& segments)
      : values_(segments.index), height_(std::ssize(segments.list) + 1) {}

  [[nodiscard]] at::Tensor starts(int64_t column) const {
    return values_.narrow(0, column * height_, height_);
  }
  [[nodiscard]] at::Tensor lengths(int64_t column) const { return starts(column).slice(0, 0, -1); }
  [[nodiscard]] at::Tensor slots(int64_t columns) const {
    return values_.slice(0, columns * height_);
  }

 private:
  at::Tensor values_;
  int64_t height_;
};

std::vector<int32_t> index_of(std::span<const Segment> list, KeyLocation keys) {
  std::vector<int32_t> index;
  const auto add_column = [&](const auto& entry, int32_t last = 0) {
    std::ranges::transform(list, std::back_inserter(index), entry);
    index.push_back(last);
  };
  std::vector<int32_t> slots;
  const auto add_slots = [&](Span span) {
    for (int32_t slot = span.begin; slot < span.end(); ++slot) slots.push_back(slot);
  };

  const int32_t first_row = list.front().tokens.begin;
  add_column([&](const Segment& segment) { return segment.tokens.begin - first_row; },
             list.back().tokens.end() - first_row);
  if (keys == KeyLocation::kInBatch) {
    index.push_back(0);
    for (const Segment& segment : list) {
      add_slots(segment.prefix);
      add_slots(segment.own);
      index.push_back(static_cast<int32_t>(slots.size()));
    }
  } else {
    for (const auto part : {&Segment::own, &Segment::prefix}) {
      add_column([&](const Segment& segment) { return (segment.*part).begin; });
      add_column([&](const Segment& segment) { return (segment.*part).length; });
    }
    for (const Segment& segment : list) add_slots({segment.first_slot(), segment.tokens.length});
  }
  index.insert(index.end(), slots.begin(), slots.end());
  return index;
}

/// Describes the segments of one call of flash attention.
Segments describe_call(std::vector<Segment> list, KeyLocation keys, int32_t window,
                       at::Device device) {
  int32_t queries = 0;
  int32_t context = 0;
  for (const auto& [tokens, prefix, own] : list) {
    queries = std::max(queries, tokens.length);
    context =
        std::max(context, keys == KeyLocation::kInBatch ? prefix.length + own.length
                                                        : std::max(prefix.length, own.length));
  }
  // A loose bound costs little, and lets one CUDA graph serve many decoding passes.
  if (keys == KeyLocation::kInCache)
    context = std::max(512, int32_t(std::bit_ceil(uint32_t(context))));
  const at::Tensor index = upload(at::tensor(index_of(list, keys)), device);
  return {std::move(list), window, index, queries, context};
}

/// A call over the prefixes cannot slide a window, whose start differs by sequence. So where a
/// window hides a part of the prefix from some of a segment's tokens, each becomes a segment. That
/// happens only when a sequence is computed again, or continued.
std::vector<Segment> split_at_windows(const Segments& segments) {
  std::vector<Segment> list;
  for (const Segment& segment : segments.list) {
    const auto& [tokens, prefix, own] = segment;
    if (segments.window == 0 || prefix.length == 0 ||
        prefix.length + own.length <= segments.window) {
      list.push_back(segment);
      continue;
    }
    for (int32_t row = tokens.begin; row < tokens.end(); ++row)
      list.push_back(segment.part({row, 1}).within(segments.window));
  }
  return list;
}

/// One call of flash attention in training, on a part of the batch.
class TrainingCall {
 public:
  TrainingCall(Qkv qkv, const Segments& part, double score_divisor)
      : qkv_(std::move(qkv)),
        first_row_(part.list.front().tokens.begin),
        end_row_(part.list.back().tokens.end()),
        slots_(Index(part).slots(2)),
        // A bound of 1 would choose the kernel for decoding, which has no backward pass.
        sequences_{.query_starts = Index(part).starts(0),
                   .key_starts = Index(part).starts(1),
                   .max_queries = std::max<int64_t>(2, part.max_queries),
                   .max_keys = part.max_keys,
                   .is_causal = true,
                   .window = part.window,
                   .score_divisor = score_divisor} {}

  at::Tensor forward() {
    flash::Attended attended = flash::forward(gathered(), sequences_);
    log_sums_ = attended.log_sums;
    return attended.output;
  }

  /// Given the whole batch's output and its gradient, returns the gradient of the part's queries.
  /// It adds those of the copies of each key and value to `sums`.
  [[nodiscard]] at::Tensor backward(const at::Tensor& grad, const at::Tensor& output,
                                    const KeyValues& sums) const {
    const auto [query, key, value] =
        flash::backward(own_rows(grad), gathered(), {own_rows(output), log_sums_}, sequences_);
    sums.keys.index_add_(0, slots_, key.to(at::kFloat));
    sums.values.index_add_(0, slots_, value.to(at::kFloat));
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

/// A segment's queries, and a copy of the keys and values up to its last.
Qkv seen_by(const Segment& segment, const Qkv& all) {
  const auto context = [&](const at::Tensor& slots) {
    return at::cat({rows_at(slots, segment.prefix), rows_at(slots, segment.own)});
  };
  return {rows_at(all.query, segment.tokens).detach(), context(all.key), context(all.value)};
}

/// Causal attention of one sequence's last tokens. The heads that share keys count as further
/// queries, so that those are not copied for each.
at::Tensor attend_masked(const Qkv& qkv, int32_t window, double score_divisor) {
  const int64_t tokens = qkv.query.size(0);
  const int64_t first = qkv.key.size(0) - tokens;
  const int64_t sharing = qkv.query.size(1) / qkv.key.size(1);
  at::Tensor mask = qkv.query.new_ones({tokens, first + tokens}, at::kBool).tril(first);
  if (window > 0) mask = mask.triu(first + 1 - window);
  const auto by_head = [](const at::Tensor& rows) { return rows.transpose(0, 1).unsqueeze(0); };
  const at::Tensor output = at::scaled_dot_product_attention(
      by_head(qkv.query).reshape({1, qkv.key.size(1), sharing * tokens, -1}), by_head(qkv.key),
      by_head(qkv.value), mask.expand({sharing, -1, -1}).flatten(0, 1), /*dropout_p=*/0,
      /*is_causal=*/false, 1 / score_divisor);
  return output.reshape({qkv.query.size(1), tokens, -1}).transpose(0, 1);
}

}  // namespace

Segments describe(Segments segments, KeyLocation keys, at::Device device) {
  if (keys == KeyLocation::kInCache)
    return describe_call(split_at_windows(segments), keys, segments.window, device);
  constexpr int64_t kMaxCopies = 4;  // of the batch's keys, in one call
  const int64_t max_gathered = kMaxCopies * segments.list.back().own.end();
  std::vector<Segment> part;
  int64_t gathered = 0;
  for (const Segment& segment : segments.list) {
    const int64_t context = segment.prefix.length + segment.own.length;
    if (gathered + context > max_gathered) {
      segments.parts.push_back(
          describe_call(std::exchange(part, {}), keys, segments.window, device));
      gathered = 0;
    }
    part.push_back(segment);
    gathered += context;
  }
  segments.parts.push_back(describe_call(std::move(part), keys, segments.window, device));
  return segments;
}

at::Tensor attention(const Qkv& qkv, const Segments& segments, double score_divisor) {
  const Qkv x{qkv.query.detach(), qkv.key.detach(), plain(qkv.value)};
  std::vector<TrainingCall> calls;
  std::vector<at::Tensor> outputs;
  outputs.reserve(segments.parts.size());
  for (const Segments& part : segments.parts)
    outputs.push_back(calls.emplace_back(x, part, score_divisor).forward());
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
  const int32_t window = segments.window;
  std::vector<at::Tensor> outputs;
  outputs.reserve(parts.size());
  for (const Segment& part : parts)
    outputs.push_back(attend_masked(seen_by(part, x), window, score_divisor));
  return with_backward(
      joined(outputs), {qkv.query, qkv.key, qkv.value}, [=](const at::Tensor& grad) {
        Grads sums;
        for (const at::Tensor& input : {x.query, x.key, x.value})
          sums.push_back(input.new_zeros(input.sizes(), at::kFloat));
        for (const Segment& part : parts) {
          const at::AutoGradMode grad_mode(true);
          const auto [query, key, value] = seen_by(part, x);
          attend_masked({query.requires_grad_(), key.requires_grad_(), value.requires_grad_()},
                        window, score_divisor)
              .backward(rows_at(grad, part.tokens));
          rows_at(sums[0], part.tokens).copy_(query.grad());
          for (const auto& [sum, own] : {std::pair(sums[1], key.grad()), {sums[2], value.grad()}}) {
            rows_at(sum, part.prefix).add_(own.slice(0, 0, part.prefix.length));
            rows_at(sum, part.own).add_(own.slice(0, part.prefix.length));
          }
        }
        return sums;
      });
}

bool can_fuse(const QkvSteps& steps) {
  const at::Tensor& norm = steps.query_norm.value;
  const at::Tensor& rotations = steps.rotations.key;
  return (!rotations.defined() || rotations.size(1) == steps.head_dim) &&
         (!norm.defined() || norm.numel() == steps.head_dim);
}

at::Tensor cached_attention(const at::Tensor& projected, const QkvSteps& steps,
                            const Segments& segments, double score_divisor,
                            const KeyValues& cache) {
  const Index index(segments);
  const int64_t tokens = projected.size(0);
  const auto head_dim = static_cast<int32_t>(steps.head_dim);
  const auto table_of = [](const at::Tensor& rotations) {
    return rotations.defined() ? rows_of(rotations) : Rows{};
  };
  const at::Tensor queries = projected.new_empty(
      {tokens, (projected.size(1) / head_dim) - (2 * steps.kv_heads), head_dim});
  launch(PrepareQkv{.projected = rows_of(projected),
                    .head_dim = head_dim,
                    .bias = row_of(steps.bias.value),
                    .query_norm = row_of(steps.query_norm.value),
                    .key_norm = row_of(steps.key_norm.value),
                    .eps = static_cast<float>(steps.eps),
                    .query_rotations = table_of(steps.rotations.query),
                    .key_rotations = table_of(steps.rotations.key),
                    .slots = pointer_to<int32_t>(index.slots(5)),
                    .queries = tokens_of(queries),
                    .cached_keys = tokens_of(cache.keys),
                    .cached_values = tokens_of(cache.values)},
         tokens, projected.size(1) / 2);

  const auto attend = [&](int64_t column, bool is_causal) {
    return flash::forward(
        {queries, cache.keys, cache.values},
        {index.starts(0), index.starts(column), index.lengths(column + 1), segments.max_queries,
         segments.max_keys, is_causal, is_causal ? segments.window : 0, score_divisor});
  };
  const flash::Attended own = attend(1, /*is_causal=*/true);
  const flash::Attended prefix = attend(3, /*is_causal=*/false);
  const JoinPrefix join{tokens_of(own.output), tokens_of(prefix.output), rows_of(own.log_sums),
                        rows_of(prefix.log_sums), head_dim};
  launch(join, tokens, join.own.width);
  return own.output;
}

}  // namespace cohort::policy::gpu
