#include "policy/ops/gpu/cached_attention.h"

#include <ATen/ops/tensor.h>

#include <algorithm>
#include <bit>

#include "policy/gpu.h"
#include "policy/ops/gpu/flash.h"
#include "policy/ops/gpu/operands.h"
#include "policy/upload.h"

namespace cohort::policy::gpu {
namespace {

/// One sequence of a call to flash attention: rows of the queries, and the slots that they see.
struct Tile {
  Span queries;
  Span keys;
};

/// Segments::index for a cache. All that attention needs to know about a batch is in that one int32
/// tensor, so that it takes one upload, and a CUDA graph gets a new batch with one copy. It holds
/// a table for the sequences' own keys, a table for their prefixes, and each token's slot.
///
/// A table has three columns, each with an entry for every segment and one more. Two members of a
/// group whose prompt is in slots 0-8, with 3 folded heads, have:
///
///                   own          prefix
///   query_starts    0   3   6    0  6  6
///   key_starts      32  64  0    0  0  0
///   key_counts      4   4   0    9  0  0
class CacheIndex {
 public:
  struct Table {
    at::Tensor query_starts;
    at::Tensor key_starts;
    at::Tensor key_counts;  // without the last entry
  };

  static at::Tensor write(const Segments& segments, const std::vector<Tile>& own,
                          const std::vector<Tile>& prefixes) {
    std::vector<int32_t> index;
    for (std::vector<Tile> tiles : {own, prefixes}) {
      tiles.resize(segments.list.size() + 1, {.queries = {tiles.back().queries.end(), 0}});
      for (const Tile& tile : tiles) index.push_back(tile.queries.begin);
      for (const Tile& tile : tiles) index.push_back(tile.keys.begin);
      for (const Tile& tile : tiles) index.push_back(tile.keys.length);
    }
    for (const Segment& segment : segments.list) {
      for (int32_t token = 0; token < segment.tokens.length; ++token)
        index.push_back(segment.first_slot() + token);
    }
    return at::tensor(index);
  }

  explicit CacheIndex(const Segments& segments)
      : values_(segments.index), height_(std::ssize(segments.list) + 1) {}

  [[nodiscard]] Table own() const { return table_from(0); }
  [[nodiscard]] Table prefixes() const { return table_from(3); }
  [[nodiscard]] at::Tensor write_slots() const { return values_.slice(0, 6 * height_); }

 private:
  [[nodiscard]] Table table_from(int64_t column) const {
    const auto columns = values_.narrow(0, column * height_, 3 * height_).chunk(3);
    return {columns[0], columns[1], columns[2].slice(0, 0, -1)};
  }

  at::Tensor values_;
  int64_t height_;
};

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

/// Whether a decoding pass has too few sequences to fill the GPU, and long ones. Flash attention
/// then splits each one's keys among its blocks, but only if it gets single, unfolded queries.
bool gains_by_splitting(const Segments& segments, int64_t kv_heads) {
  constexpr int64_t kBlocksToFill = 200;  // flash attention's own bound is 211 on an H100
  return segments.max_queries == 1 && std::ssize(segments.list) * kv_heads < kBlocksToFill &&
         segments.max_keys > kLongKeys;
}

/// Returns a tile for each segment's own slots or for its prefix. Neighbours with the same slots
/// share one, up to `max_queries`, so that a group reads its prompt's keys once.
std::vector<Tile> tiles_of(const Segments& segments, Span Segment::* part, int64_t max_queries) {
  std::vector<Tile> tiles;
  for (const Segment& segment : segments.list) {
    const Span queries{segment.tokens.begin * segments.folded_heads,
                       segment.tokens.length * segments.folded_heads};
    if (!tiles.empty() && tiles.back().keys == segment.*part &&
        tiles.back().queries.length + queries.length <= max_queries) {
      tiles.back().queries.length += queries.length;
    } else {
      tiles.push_back({queries, segment.*part});
    }
  }
  return tiles;
}

const float* sinks_of(const Scoring& scoring) {
  return scoring.sinks.value.defined() ? pointer_to<float>(scoring.sinks.value) : nullptr;
}

}  // namespace

Segments describe_in_cache(const Segments& segments, const AttentionShape& shape, bool for_flash,
                           at::Device device) {
  constexpr int64_t kTileQueries = 128;  // that one block of flash attention takes
  Segments all{split_at_windows(segments), segments.window};
  uint32_t keys = 512;
  for (const auto& [tokens, prefix, own] : all.list) {
    all.max_queries = std::max<int64_t>(all.max_queries, tokens.length);
    keys =
        std::max({keys, static_cast<uint32_t>(prefix.length), static_cast<uint32_t>(own.length)});
  }
  // A loose bound costs little, and lets one CUDA graph serve many decoding passes.
  all.max_keys = std::bit_ceil(keys);
  all.max_prefix_queries = all.max_queries;
  if (for_flash && !gains_by_splitting(all, shape.kv_heads)) {
    // A single token needs no causal mask, so its heads can stand for several tokens.
    if (all.max_queries == 1) all.folded_heads = static_cast<int32_t>(shape.heads / shape.kv_heads);
    all.max_prefix_queries = std::max(kTileQueries, all.max_queries * all.folded_heads);
  }
  all.index = upload(CacheIndex::write(all, tiles_of(all, &Segment::own, /*max_queries=*/0),
                                       tiles_of(all, &Segment::prefix, all.max_prefix_queries)),
                     device);
  return all;
}

bool can_fuse(const QkvSteps& steps) {
  const at::Tensor& norm = steps.query_norm.value;
  return !norm.defined() || norm.numel() == steps.head_dim;
}

at::Tensor store_keys(const at::Tensor& projected, const QkvSteps& steps, const Segments& segments,
                      const KeyValues& cache) {
  const int64_t tokens = projected.size(0);
  const int64_t heads = (projected.size(1) / steps.head_dim) - (2 * steps.kv_heads);
  const auto table_of = [](const at::Tensor& rotations) {
    return rotations.defined() ? rows_of(rotations) : Rows{};
  };
  at::Tensor queries = projected.new_empty(
      {tokens * segments.folded_heads, heads / segments.folded_heads, steps.head_dim});
  launch(PrepareQkv{.projected = rows_of(projected),
                    .head_dim = static_cast<int32_t>(steps.head_dim),
                    .bias = row_of(steps.bias.value),
                    .query_norm = row_of(steps.query_norm.value),
                    .key_norm = row_of(steps.key_norm.value),
                    .eps = static_cast<float>(steps.eps),
                    .query_rotations = table_of(steps.rotations.query),
                    .key_rotations = table_of(steps.rotations.key),
                    .slots = pointer_to<int32_t>(CacheIndex(segments).write_slots()),
                    .queries = tokens_of(queries),
                    .folded_heads = segments.folded_heads,
                    .cached_keys = tokens_of(cache.keys),
                    .cached_values = tokens_of(cache.values)},
         tokens, projected.size(1) / 2);
  return queries;
}

at::Tensor attend_with_flash(const Qkv& qkv, const Segments& segments, const Scoring& scoring) {
  const auto attend = [&](const CacheIndex::Table& table, int64_t max_queries, bool is_causal) {
    return flash::forward(
        qkv, {table.query_starts, table.key_starts, table.key_counts, max_queries,
              segments.max_keys, is_causal, is_causal ? segments.window : 0, scoring.divisor});
  };
  const CacheIndex index(segments);
  const int32_t folded = segments.folded_heads;
  const flash::Attended own =
      attend(index.own(), segments.max_queries * folded, /*is_causal=*/segments.max_queries > 1);
  const flash::Attended prefix =
      attend(index.prefixes(), segments.max_prefix_queries, /*is_causal=*/false);
  const at::Tensor& query = qkv.query;
  at::Tensor output =
      query.new_empty({query.size(0) / folded, query.size(1) * folded, query.size(2)});
  const JoinPrefix join{.own = tokens_of(own.output),
                        .prefix = tokens_of(prefix.output),
                        .own_log_sums = rows_of(own.log_sums),
                        .prefix_log_sums = rows_of(prefix.log_sums),
                        .head_dim = static_cast<int32_t>(query.size(2)),
                        .folded_heads = folded,
                        .sinks = sinks_of(scoring),
                        .out = tokens_of(output)};
  launch(join, output.size(0), join.out.width);
  return output;
}

at::Tensor decode_without_flash(const Qkv& qkv, const Segments& segments, const Scoring& scoring) {
  const auto spans_of = [](const CacheIndex::Table& table) {
    return AttendToCache::Spans{pointer_to<int32_t>(table.key_starts),
                                pointer_to<int32_t>(table.key_counts)};
  };
  const CacheIndex index(segments);
  const at::Tensor queries = qkv.query.flatten(0, 1);
  const at::Tensor scratch =
      queries.new_empty({queries.size(0), AttendToCache::kTile + queries.size(1)}, at::kFloat);
  const at::Tensor output = queries.new_empty(queries.sizes());
  launch(AttendToCache{.queries = rows_of(queries),
                       .heads = static_cast<int32_t>(qkv.query.size(1)),
                       .keys = tokens_of(qkv.key),
                       .values = tokens_of(qkv.value),
                       .prefixes = spans_of(index.prefixes()),
                       .own = spans_of(index.own()),
                       .scale = static_cast<float>(1 / scoring.divisor),
                       .sinks = sinks_of(scoring),
                       .scratch = pointer_to<float>(scratch),
                       .out = rows_of(output)},
         queries.size(0), int64_t{AttendToCache::kTile} * kPack);
  return output.view(qkv.query.sizes());
}

}  // namespace cohort::policy::gpu
