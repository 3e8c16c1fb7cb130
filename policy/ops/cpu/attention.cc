#include "policy/ops/cpu/attention.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <memory_resource>
#include <vector>

#include "policy/ops/cpu/parallel.h"
#include "policy/ops/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "policy/ops/cpu/attention.cc"
#include <hwy/foreach_target.h>

#include <hwy/cache_control.h>

#include "policy/ops/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cohort::policy::cpu::HWY_NAMESPACE {

constexpr int kTileRows = 6;
constexpr int64_t kQueryRows = 48;  // rows of a QueryBlock, whose scores are computed together

/// A view of a matrix with any strides.
template <typename T>
struct Strided {
  T* data;
  int64_t row_stride;
  int64_t column_stride = 1;

  [[nodiscard]] T* at(int64_t row, int64_t column = 0) const {
    return data + (row * row_stride) + (column * column_stride);
  }
  [[nodiscard]] Strided from(int64_t row, int64_t column) const {
    return {at(row, column), row_stride, column_stride};
  }
  [[nodiscard]] Strided transposed() const { return {data, column_stride, row_stride}; }
};

/// Adds left · right to a tile of `out`, which stays in registers meanwhile.
template <int kRows, int kVectors, typename T>
HWY_NOINLINE void add_tile(Strided<float> left, Strided<T> right, int64_t depth,
                           Strided<float> out) {
  Vector sums[kRows][kVectors];
  const auto for_each_sum = [&](const auto& body) HWY_ATTR {
    HWY_UNROLL(12)
    for (int i = 0; i < kRows * kVectors; ++i) {  // the shorter side varies first, in registers
      const int row = kRows < kVectors ? i % kRows : i / kVectors;
      const int v = kRows < kVectors ? i / kRows : i % kVectors;
      body(row, v * kLanes, sums[row][v]);
    }
  };
  for_each_sum([&](int row, int64_t at, Vector& sum) HWY_ATTR { sum = load(out.at(row) + at); });
  for (int64_t k = 0; k < depth; ++k) {
    for_each_sum([&](int row, int64_t at, Vector& sum) HWY_ATTR {
      sum = hn::MulAdd(splat(*left.at(row, k)), load(right.at(k) + at), sum);
    });
  }
  for_each_sum([&](int row, int64_t at, Vector& sum) HWY_ATTR { store(sum, out.at(row) + at); });
}

/// out += left · right, adding the terms in order of depth. `columns` is a multiple of kTile.
template <typename T>
void add_product(Strided<float> left, Strided<T> right, Strided<float> out, int64_t rows,
                 int64_t depth, int64_t columns) {
  for (int64_t column = 0; column < columns; column += kTile) {
    for (int64_t row = 0; row < rows; row += kTileRows) {
      with_constant<kTileRows>(rows - row, [&](auto count) HWY_ATTR {
        // Few rows take more vectors, or each sum would wait for its last addition.
        constexpr int kRows = decltype(count)::value;
        constexpr int kVectors = kRows <= 3 && 4 * kLanes <= kTile ? 4 : 2;
        for (int64_t at = column; at < column + kTile; at += kVectors * kLanes)
          add_tile<kRows, kVectors>(left.from(row, 0), right.from(0, at), depth, out.from(row, at));
      });
    }
  }
}

int64_t padded(int64_t head_dim) { return ceil_div(head_dim, kTile) * kTile; }

template <typename T>
Strided<T> tile_of(const Attention& attention, const Slots& slots, int64_t slot, int64_t kv_head) {
  const int64_t tile = (slot / kTile * attention.kv_heads) + kv_head;
  return {static_cast<T*>(slots.tiles) + (tile * attention.head_dim * kTile), kTile};
}

template <typename T>
Strided<T> rows_from(const Attention& attention, const Slots& slots, int64_t slot,
                     int64_t kv_head) {
  const int64_t width = padded(attention.head_dim);
  const int64_t row = (slot * attention.kv_heads) + kv_head;
  return {static_cast<T*>(slots.rows) + (row * width), attention.kv_heads * width};
}

/// A temporary fp32 matrix, which starts as zeros.
class Scratch : public Strided<float> {
 public:
  Scratch(int64_t rows, int64_t columns)
      : Strided{nullptr, columns}, memory_(rows * columns, &pool()) {
    data = memory_.data();
  }

 private:
  /// Each thread has its own, as they would wait for the lock of the process's one heap.
  static std::pmr::memory_resource& pool() {
    thread_local std::pmr::unsynchronized_pool_resource own(
        {.max_blocks_per_chunk = 4, .largest_required_pool_block = 1 << 18});
    return own;
  }

  std::pmr::vector<float> memory_;
};

/// Attention for a block of queries: consecutive tokens of one segment, with query heads that share
/// a KV head. A row is one head of one token.
///
/// Unlike flash attention, it holds the block's whole [rows, context] matrix of scores, which is
/// small because the rows are few. The context is two ranges of slots: the shared prompt, then the
/// sequence's own tokens. Forward computes P = softmax(scale · Q · Kᵀ), with zeros for each row's
/// future and for what lies before its window, and then O = P · V.
///
/// Backward saves nothing from forward. It computes P again and, given dO:
///   dP = dO · Vᵀ
///   dS = scale · P ∘ (dP − rowsum(P ∘ dP))
///   dQ = dS · K,  dK += dSᵀ · Q,  dV += Pᵀ · dO
/// So three products serve both passes: dots() multiplies by Kᵀ or Vᵀ, weighted_sum() by V or K,
/// and add_to_slots() accumulates dK or dV.
template <typename T>
class QueryBlock {
 public:
  QueryBlock(const Attention& attention, const Segment& segment, Span heads)
      : attention_(attention),
        tokens_(segment.tokens),
        heads_(heads),
        kv_head_(heads.begin / (attention.heads() / attention.kv_heads)),
        rows_(int64_t{tokens_.length} * heads.length),
        width_(padded(attention.head_dim)),
        first_position_(segment.first_position()),
        key_spans_{segment.prefix,
                   {segment.own.begin, segment.own.length + attention.ahead_of(tokens_.end() - 1)}},
        context_(key_spans_[0].length + key_spans_[1].length) {}

  void forward(const Matrix& out) const {
    scatter(weighted_sum(probabilities(gather(attention_.query), nullptr), attention_.values), out);
  }

  void backward(const Matrix& grad, const Matrix& query_grad, float* key_grad,
                float* value_grad) const {
    const Scratch queries = gather(attention_.query);
    const Scratch out_grad = gather(grad);
    std::vector<float> sunk(rows_);
    const Scratch probs = probabilities(queries, sunk.data());
    const Scratch score_grad = dots(out_grad, attention_.values);
    for (int64_t row = 0; row < rows_; ++row) {
      const float* p = probs.at(row);
      float* ds = score_grad.at(row);
      const float row_sum = dot(p, ds, context_);
      if (attention_.sink_grads != nullptr)
        attention_.sink_grads[head_of(row)] -= sunk[row] * row_sum;
      const Vector mean = splat(row_sum);
      for_each_vector(context_, [&](int64_t at, int64_t count) HWY_ATTR {
        const Vector centred = hn::Sub(load(ds + at, count), mean);
        store(hn::Mul(hn::Mul(load(p + at, count), centred), splat(attention_.scale)), ds + at,
              count);
      });
    }
    scatter(weighted_sum(score_grad, attention_.keys), query_grad);
    add_to_slots(score_grad, queries, key_grad);
    add_to_slots(probs, out_grad, value_grad);
  }

 private:
  [[nodiscard]] int64_t head_of(int64_t row) const { return heads_.begin + (row % heads_.length); }

  [[nodiscard]] T* place(const Matrix& matrix, int64_t row) const {
    return matrix.row<T>(tokens_.begin + (row / heads_.length)) +
           (head_of(row) * attention_.head_dim);
  }

  [[nodiscard]] Scratch gather(const Matrix& matrix) const {
    Scratch rows(rows_, width_);
    for (int64_t row = 0; row < rows_; ++row) {
      convert(place(matrix, row), attention_.head_dim, rows.at(row));
    }
    return rows;
  }

  void scatter(const Scratch& rows, const Matrix& matrix) const {
    for (int64_t row = 0; row < rows_; ++row) {
      convert(rows.at(row), attention_.head_dim, place(matrix, row));
    }
  }

  /// A sequence's own slots are read once in decoding, so they come from memory. This fetches the
  /// values of some, and the keys that follow them.
  void prefetch_for(int64_t slot, int64_t count) const {
    const Strided<T> values = rows_from<T>(attention_, attention_.values, slot, kv_head_);
    const T* keys = tile_of<T>(attention_, attention_.keys, slot + kTile, kv_head_).data;
    const bool is_last = slot + count == key_spans_[1].end();
    for (int64_t row = 0; row < count; ++row) {
      for (int64_t at = 0; at < width_; at += 64 / sizeof(T)) {
        hwy::Prefetch(values.at(row, at));
        if (!is_last) hwy::Prefetch(keys + (row * width_) + at);
      }
    }
  }

  /// Returns [rows, context]: the dot product of each row with each slot that is seen.
  [[nodiscard]] Scratch dots(const Scratch& rows, const Slots& slots) const {
    Scratch out(rows_, context_);
    const Scratch whole(rows_, kTile);
    int64_t position = 0;
    for (const Span span : key_spans_) {
      for (int64_t slot = span.begin; slot < span.end();) {
        const int64_t count = std::min(kTile - (slot % kTile), span.end() - slot);
        const Strided<T> tile = tile_of<T>(attention_, slots, slot, kv_head_);
        if (tokens_.length == 1 && span.begin == key_spans_[1].begin) prefetch_for(slot, count);
        if (count == kTile) {
          add_product(rows, tile, out.from(0, position), rows_, attention_.head_dim, kTile);
        } else {
          std::fill_n(whole.data, rows_ * kTile, 0.0F);
          add_product(rows, tile, whole, rows_, attention_.head_dim, kTile);
          for (int64_t row = 0; row < rows_; ++row)
            convert(whole.at(row, slot % kTile), count, out.at(row, position));
        }
        slot += count;
        position += count;
      }
    }
    return out;
  }

  /// `sunk` gets the probability of each row's sink, unless it is null.
  [[nodiscard]] Scratch probabilities(const Scratch& queries, float* sunk) const {
    Scratch scores = dots(queries, attention_.keys);
    for (int64_t row = 0; row < rows_; ++row) {
      const int64_t token = row / heads_.length;
      const int64_t next = first_position_ + token + 1;
      const int64_t visible = next + attention_.ahead_of(tokens_.begin + token);
      const int64_t first =
          attention_.window > 0 ? std::max<int64_t>(0, next - attention_.window) : 0;
      float* seen = scores.at(row, first);
      const float log_sum = softmax(seen, visible - first, attention_.scale, seen);
      if (attention_.sinks != nullptr) {
        const float excess = attention_.sinks[head_of(row)] - log_sum;
        const Vector kept = splat(1 / (1 + std::exp(excess)));
        for_each_vector(visible - first, [&](int64_t at, int64_t count) HWY_ATTR {
          store(hn::Mul(load(seen + at, count), kept), seen + at, count);
        });
        if (sunk != nullptr) sunk[row] = 1 / (1 + std::exp(-excess));
      }
      std::fill(scores.at(row), scores.at(row, first), 0.0F);
      std::fill(scores.at(row, visible), scores.at(row, context_), 0.0F);
    }
    return scores;
  }

  /// Returns [rows, padded head_dim]: the slots that are seen, summed with each row's weights.
  [[nodiscard]] Scratch weighted_sum(const Scratch& weights, const Slots& slots) const {
    Scratch out(rows_, width_);
    int64_t position = 0;
    for (const Span span : key_spans_) {
      add_product(weights.from(0, position), rows_from<T>(attention_, slots, span.begin, kv_head_),
                  out, rows_, span.length, width_);
      position += span.length;
    }
    return out;
  }

  /// The transpose of weighted_sum(): adds weightsᵀ · rows to the gradients of the slots that are
  /// seen.
  void add_to_slots(const Scratch& weights, const Scratch& rows, float* slot_grads) const {
    int64_t position = 0;
    for (const Span span : key_spans_) {
      add_product<float>(weights.from(0, position).transposed(), rows,
                         {slot_grads + (span.begin * width_), width_}, span.length, rows_, width_);
      position += span.length;
    }
  }

  const Attention& attention_;
  Span tokens_;
  Span heads_;
  int64_t kv_head_;
  int64_t rows_;
  int64_t width_;
  int64_t first_position_;
  std::array<Span, 2> key_spans_;  // the slots of the prefix, then those of the sequence itself
  int64_t context_;                // positions that some token sees
};

/// Returns a segment for each QueryBlock, with only the slots that its tokens see.
std::vector<Segment> split_segments(const Attention& attention, int64_t max_tokens) {
  const auto step = static_cast<int32_t>(max_tokens);
  std::vector<Segment> token_blocks;
  for (const Segment& segment : attention.segments) {
    for (int32_t token = segment.tokens.begin; token < segment.tokens.end(); token += step) {
      const Span rows{token, std::min(step, segment.tokens.end() - token)};
      token_blocks.push_back(segment.part(rows).within(attention.window));
    }
  }
  return token_blocks;
}

template <typename T>
void write_slot(const Attention& attention, const T* input, const Slots& slots, int64_t slot) {
  const int64_t size = attention.head_dim;
  for (int64_t head = 0; head < attention.kv_heads; ++head, input += size) {
    if (slots.tiles != nullptr) {
      const Strided<T> tile = tile_of<T>(attention, slots, slot, head);
      for (int64_t i = 0; i < size; ++i) *tile.at(i, slot % kTile) = input[i];
    }
    if (slots.rows != nullptr) {
      std::copy_n(input, size, rows_from<T>(attention, slots, slot, head).data);
    }
  }
}

void write_slots(const Attention& attention, std::span<const Segment> written, const Matrix& input,
                 const Slots& slots) {
  parallel(std::ssize(written), 4, [&](int64_t begin, int64_t end) HWY_ATTR {
    with_type(input.dtype, [&]<typename T>(T) HWY_ATTR {
      for (const Segment& segment : written.subspan(begin, end - begin)) {
        for (int32_t token = 0; token < segment.tokens.length; ++token) {
          write_slot(attention, input.row<T>(segment.tokens.begin + token), slots,
                     segment.first_slot() + token);
        }
      }
    });
  });
}

void forward(const Attention& attention, const Matrix& out) {
  const auto group = static_cast<int32_t>(attention.heads() / attention.kv_heads);
  const std::vector<Segment> token_blocks = split_segments(attention, ceil_div(kQueryRows, group));
  // A slot's heads lie together, so one thread takes them all if there are enough blocks.
  const int64_t blocks = std::ssize(token_blocks);
  const int64_t grain = blocks >= 8L * thread_count() ? attention.kv_heads : 1;
  parallel(blocks * attention.kv_heads, grain, [&](int64_t begin, int64_t end) HWY_ATTR {
    with_type(out.dtype, [&]<typename T>(T) HWY_ATTR {
      for (int64_t task = begin; task < end; ++task) {
        const Span heads{static_cast<int32_t>(task % attention.kv_heads) * group, group};
        QueryBlock<T>(attention, token_blocks[task / attention.kv_heads], heads).forward(out);
      }
    });
  });
}

void backward(const Attention& attention, const Matrix& grad, const Matrix& query_grad,
              const Matrix& key_grads, const Matrix& value_grads) {
  const std::vector<Segment> token_blocks = split_segments(attention, kQueryRows);
  // One thread takes a whole head, so that a shared prompt's gradient is summed in a fixed order.
  parallel(attention.heads(), 1, [&](int64_t head, int64_t /*end*/) HWY_ATTR {
    with_type(grad.dtype, [&]<typename T>(T) HWY_ATTR {
      for (const Segment& block : token_blocks) {
        QueryBlock<T>(attention, block, {static_cast<int32_t>(head), 1})
            .backward(grad, query_grad, key_grads.row<float>(head), value_grads.row<float>(head));
      }
    });
  });
}

const AttentionKernels& attention() {
  static constexpr AttentionKernels kKernels{write_slots, forward, backward};
  return kKernels;
}

}  // namespace cohort::policy::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cohort::policy::cpu {

HWY_EXPORT(attention);

const AttentionKernels& attention() { return HWY_DYNAMIC_DISPATCH(attention)(); }

}  // namespace cohort::policy::cpu
#endif
