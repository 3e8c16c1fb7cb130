#include "policy/ops/gpu/attention.h"

#include <ATen/ops/tensor.h>

#include <algorithm>
#include <bit>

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
/// Column 0 is each segment's first query row (flash attention's cu_seqlens_q).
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

  add_column([](const Segment& segment) { return segment.tokens.begin; }, list.back().tokens.end());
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

/// Sums the gradients of a row's copies.
at::Tensor scatter(const at::Tensor& grads, const at::Tensor& slots, const at::Tensor& like) {
  return like.new_zeros(like.sizes(), at::kFloat).index_add_(0, slots, grads.to(at::kFloat));
}

}  // namespace

Segments describe(std::vector<Segment> list, KeyLocation keys, at::Device device) {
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
  return {std::move(list), index, queries, context};
}

at::Tensor attention(const Qkv& qkv, const Segments& segments) {
  const Index index(segments);
  // A bound of 1 would choose the kernel for decoding, which has no backward pass.
  const flash::Sequences sequences{
      index.starts(0),   index.starts(1), {}, std::max<int64_t>(2, segments.max_queries),
      segments.max_keys,
      /*is_causal=*/true};
  const at::Tensor slots = index.slots(2);
  const Qkv x{qkv.query.detach(), qkv.key.detach(), plain(qkv.value)};
  const auto gathered = [x, slots] {
    return Qkv{x.query, x.key.index_select(0, slots), x.value.index_select(0, slots)};
  };
  const flash::Attended attended = flash::forward(gathered(), sequences);
  return with_backward(attended.output.detach(), {qkv.query, qkv.key, qkv.value},
                       [=](const at::Tensor& grad) -> Grads {
                         const auto [query, key, value] =
                             flash::backward(grad.contiguous(), gathered(), attended, sequences);
                         return {query, scatter(key, slots, x.key), scatter(value, slots, x.value)};
                       });
}

at::Tensor cached_attention(const Qkv& qkv, const Segments& segments, const KeyValues& cache) {
  const Index index(segments);
  const int64_t tokens = qkv.query.size(0);
  const StoreInCache store{tokens_of(qkv.key), tokens_of(qkv.value),
                           pointer_to<int32_t>(index.slots(5)), tokens_of(cache.keys),
                           tokens_of(cache.values)};
  launch(store, tokens, store.keys.width);

  const auto attend = [&](int64_t column, bool is_causal) {
    return flash::forward({qkv.query, cache.keys, cache.values},
                          {index.starts(0), index.starts(column), index.lengths(column + 1),
                           segments.max_queries, segments.max_keys, is_causal});
  };
  const flash::Attended own = attend(1, /*is_causal=*/true);
  const flash::Attended prefix = attend(3, /*is_causal=*/false);
  const JoinPrefix join{tokens_of(own.output), tokens_of(prefix.output), rows_of(own.log_sums),
                        rows_of(prefix.log_sums), static_cast<int32_t>(qkv.query.size(2))};
  launch(join, tokens, join.own.width);
  return own.output;
}

}  // namespace cohort::policy::gpu
