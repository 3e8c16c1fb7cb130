#include "policy/ops/cpu/matmul.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <cmath>
#include <cstring>
#include <memory>
#include <optional>
#include <utility>

#include "policy/ops/cpu/parallel.h"
#include "policy/ops/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "policy/ops/cpu/matmul.cc"
#include <hwy/foreach_target.h>

#include <hwy/cache_control.h>

#include "policy/ops/cpu/simd-inl.h"
#include "policy/ops/cpu/widen-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cohort::policy::cpu::HWY_NAMESPACE {

// A blocked matmul in the manner of BLIS, with three levels.
//
// Panels. The caller packs the right operand into panels of [words, kPanelWidth], so that the inner
// loop reads it in order, and a weight matrix can be packed once for many products. A word is 32
// bits along the depth: one fp32 element, or two 16-bit ones. A matrix in four bits is widened a
// panel at a time instead, just before that is used.
//
// Tiles. kTileRows left rows times one panel is a tile of the product, whose sums stay in
// registers. At each depth, multiply_tile() broadcasts one left element for each row, and
// multiplies it by the panel's vectors.
//
// Blocks. A thread takes a block of tiles, and walks the depth in slices, so that its operands stay
// in cache. It copies each slice of the left operand just before it is used. Each slice continues
// the sums of the one before, and the depth is never split among threads. So the order of an
// element's additions is always the same.
constexpr int kTileRows = 6;
constexpr int kTileVectors = HWY_ARCH_X86 && kLanes < 16 ? 2 : 4;  // 16 or 32 registers
constexpr int64_t kPanelWidth = kTileVectors * kLanes;
#ifdef HWY_NATIVE_DOT_BF16
constexpr bool kNativeBf16 = HWY_NATIVE_DOT_BF16;
#else  // before Highway 1.2
constexpr bool kNativeBf16 = false;
#endif

// A block of the product is summed in fp32 scratch, with its slice of the left operand in L2.
constexpr int64_t kBlockRows = 12L * kTileRows;
constexpr int64_t kBlockColumns = 576;
constexpr int64_t kBlockWords = 384;  // of a slice; fewer rows may take up to twice as many

/// What the inner loop multiplies.
enum class Loop : uint8_t {
  kFloats,   // fp32 by fp32
  kWidened,  // bf16 that was widened when packed, by bf16 pairs that are widened in registers
  kHalves,   // fp16 that was widened when packed, by fp16 that is widened as it is loaded
  kPairs,    // bf16 pairs by bf16 pairs, with the CPU's dot product
};

constexpr int64_t words_in(int64_t depth, Dtype dtype) {
  return dtype == Dtype::kF32 ? depth : ceil_div(depth, 2);
}

/// Fills `count` words with the pairs of elements at the same place of two rows.
HWY_INLINE void pair_up(const uint16_t* first, const uint16_t* second, int64_t count,
                        uint32_t* out) {
  constexpr hn::RebindToUnsigned<Floats> kWords;
  const auto widened = [&](const uint16_t* from) HWY_ATTR {
    return hn::PromoteTo(kWords, hn::LoadU(hn::Rebind<uint16_t, Floats>(), from));
  };
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes)
    hn::StoreU(hn::Or(widened(first + i), hn::ShiftLeft<16>(widened(second + i))), kWords, out + i);
  for (; i < count; ++i) out[i] = first[i] | (uint32_t{second[i]} << 16);
}

/// Fills one word of the panel that begins at the line `first`, with zeros past the operand's
/// edges. With kPaired, a Word holds two elements that are neighbours in depth, and otherwise one.
template <typename Bits, typename Word, bool kPaired>
HWY_INLINE void pack_word(const Operand& source, int64_t first, int64_t word,
                          Word* HWY_RESTRICT out) {
  const int64_t k = kPaired ? 2 * word : word;
  const int64_t line_stride = source.transposed ? 1 : source.depth;
  const int64_t depth_stride = source.transposed ? source.lines : 1;
  const Bits* from =
      static_cast<const Bits*>(source.data) + (first * line_stride) + (k * depth_stride);
  if (first + kPanelWidth > source.lines || k + (kPaired ? 2 : 1) > source.depth) {
    const auto element = [&](int64_t line, int64_t more) -> uint32_t {
      const bool is_inside = first + line < source.lines && k + more < source.depth;
      return is_inside ? from[(line * line_stride) + (more * depth_stride)] : 0;
    };
    for (int64_t line = 0; line < kPanelWidth; ++line)
      out[line] = element(line, 0) | (kPaired ? element(line, 1) << 16 : 0);
  } else if (!source.transposed) {
    for (int64_t line = 0; line < kPanelWidth; ++line)
      std::memcpy(out + line, from + (line * line_stride), sizeof(Word));
  } else if constexpr (kPaired) {
    pair_up(from, from + depth_stride, kPanelWidth, out);
  } else {
    std::copy_n(from, kPanelWidth, out);
  }
}

/// Each thread reads consecutive rows of the operand's memory, a few at a time.
template <typename Bits, typename Word, bool kPaired>
void pack_panels(const Operand& source, int64_t words, Word* out) {
  const auto pack_part = [=](int64_t first_line, int64_t end_line, int64_t begin,
                             int64_t end) HWY_ATTR {
    for (int64_t first = first_line; first < end_line; first += kPanelWidth) {
      for (int64_t word = begin; word < end; ++word)
        pack_word<Bits, Word, kPaired>(source, first, word,
                                       out + (first * words) + (word * kPanelWidth));
    }
  };
  if (source.transposed) {
    parallel(words, 32, [&](int64_t begin, int64_t end) HWY_ATTR {
      for (int64_t word = begin; word < end; word += 4)
        pack_part(0, source.lines, word, std::min(end, word + 4));
    });
  } else {
    parallel(source.lines, 128,
             [&](int64_t begin, int64_t end) HWY_ATTR { pack_part(begin, end, 0, words); });
  }
}

int64_t packed_size(const Operand& right) {
  return ceil_div(right.lines, kPanelWidth) * kPanelWidth * words_in(right.depth, right.dtype);
}

void pack(const Operand& right, uint32_t* packed) {
  const int64_t words = words_in(right.depth, right.dtype);
  if (right.dtype == Dtype::kF32) {
    pack_panels<uint32_t, uint32_t, false>(right, words, packed);
  } else if (right.dtype == Dtype::kBf16) {
    pack_panels<uint16_t, uint32_t, true>(right, words, packed);
  } else {
    pack_panels<uint16_t, uint16_t, false>(right, 2 * words, reinterpret_cast<uint16_t*>(packed));
  }
}

/// The left words for each right word: two where the left operand is widened to fp32.
template <Loop kLoop>
constexpr int64_t kLeftWords = kLoop == Loop::kWidened || kLoop == Loop::kHalves ? 2 : 1;

struct Block {
  int64_t first_row;
  int64_t rows;
  int64_t first_column;
  int64_t columns;
};

/// The words between two rows of a LeftSlice. The 16 more keep them in different sets of the cache.
constexpr int64_t kSliceLength = (4 * kBlockWords) + 16;

/// What one thread needs for a block. It is too large for a small stack.
struct Workspace {
  alignas(64) uint32_t left[kBlockRows * kSliceLength];
  alignas(64) uint32_t widened[2 * kBlockWords * kPanelWidth];
  alignas(64) float sums[kBlockRows * kBlockColumns];
};

Workspace& own_workspace() {
  thread_local const auto own = std::make_unique_for_overwrite<Workspace>();
  return *own;
}

/// One thread's copy of a block's left rows over a slice of the depth, as the inner loop reads
/// them. It has the orientation of the operand, so whole vectors are copied.
template <Loop kLoop, typename T, bool kTransposed>
class LeftSlice {
 public:
  static constexpr int64_t kRowStride = kTransposed ? 1 : kSliceLength;
  static constexpr int64_t kDepthStride = kTransposed ? kBlockRows : 1;

  explicit LeftSlice(const Operand& source) : source_(source) {}

  /// `first` and `words` count the right operand's words.
  void copy(const Block& block, int64_t first, int64_t words) {
    if (std::exchange(held_, {block.first_row, first}) == std::pair(block.first_row, first)) return;
    constexpr int64_t kInWord = 4 / sizeof(T);
    const int64_t begin = first * kInWord;
    const int64_t depth = std::min(words * kInWord, source_.depth - begin);
    const auto* data = static_cast<const T*>(source_.data);
    const int64_t length = words * kLeftWords<kLoop>;
    for (int64_t row = 0; row < block.rows; ++row) *at(row, length - 1) = 0;  // for an odd depth

    if (!kTransposed) {
      for (int64_t row = 0; row < block.rows; ++row)
        copy_run(data + ((block.first_row + row) * source_.depth) + begin, depth, at(row, 0));
      return;
    }
    for (int64_t k = 0; k < depth; k += kLoop == Loop::kPairs ? 2 : 1) {
      const T* from = data + ((begin + k) * source_.lines) + block.first_row;
      for (int64_t row = 0; row < block.rows + 32; row += 32)
        hwy::Prefetch(from + (8 * source_.lines) + row);
      if constexpr (kLoop == Loop::kPairs) {
        const auto* bits = reinterpret_cast<const uint16_t*>(from);
        static constexpr uint16_t kZeros[kBlockRows] = {};
        pair_up(bits, k + 1 < depth ? bits + source_.lines : kZeros, block.rows, at(0, k / 2));
      } else {
        copy_run(from, block.rows, at(0, k));
      }
    }
  }

  uint32_t* at(int64_t row, int64_t k) { return words_ + (row * kRowStride) + (k * kDepthStride); }

 private:
  static void copy_run(const T* from, int64_t count, uint32_t* to) {
    if constexpr (kLoop == Loop::kPairs) {
      std::memcpy(to, from, count * sizeof(T));
    } else {
      convert(from, count, reinterpret_cast<float*>(to));
    }
  }

  const Operand& source_;
  std::pair<int64_t, int64_t> held_{-1, -1};  // its first row and word
  uint32_t* words_ = own_workspace().left;
};

/// The arguments of multiply_tile(): one tile of the product, over one slice of the depth.
struct Tile {
  const uint32_t* left;
  const uint32_t* right;
  int64_t words;
  float* sums;               // rows are kBlockColumns apart
  bool resume;               // start from `sums`, not from zero
  const uint32_t* prefetch;  // this tile's part of the next right panel
  int64_t prefetch_stride;
};

template <Loop kLoop, typename Left, int kRows>
HWY_NOINLINE void multiply_tile(const Tile& tile) {
  constexpr hn::RebindToUnsigned<Floats> kWords;
  constexpr hn::Repartition<Bf16, Floats> kPairs;
  Vector sums[kRows][kTileVectors];
  const auto for_each_sum = [&](const auto& body) HWY_ATTR {
    HWY_UNROLL(6)
    for (int row = 0; row < kRows; ++row) {
      HWY_UNROLL(4)
      for (int v = 0; v < kTileVectors; ++v) body(row, v, sums[row][v]);
    }
  };
  const auto place = [out = tile.sums](int row, int v) {
    return out + (row * kBlockColumns) + (v * kLanes);
  };
  for_each_sum([&](int row, int v, Vector& sum)
                   HWY_ATTR { sum = tile.resume ? load(place(row, v)) : zeros(); });

  const uint32_t* left = tile.left;
  const uint32_t* right = tile.right;
  const uint32_t* prefetch = tile.prefetch;
  for (int64_t word = tile.words; word > 0; --word) {
    hwy::Prefetch(prefetch);
    const auto column = [&](int v) HWY_ATTR { return hn::LoadU(kWords, right + (v * kLanes)); };
    const auto step = [&](const uint32_t* rows, const auto& right_vector) HWY_ATTR {
      for_each_sum([&](int row, int v, Vector& sum) HWY_ATTR {
        const Vector element = splat(std::bit_cast<float>(rows[row * Left::kRowStride]));
        sum = hn::MulAdd(element, hn::BitCast(kFloats, right_vector(v)), sum);
      });
    };
    if constexpr (kLoop == Loop::kFloats) {
      step(left, column);
    } else if constexpr (kLoop == Loop::kWidened) {
      step(left, [&](int v) HWY_ATTR { return hn::ShiftLeft<16>(column(v)); });
      step(left + Left::kDepthStride,
           [&](int v) HWY_ATTR { return hn::And(column(v), hn::Set(kWords, 0xFFFF0000)); });
    } else if constexpr (kLoop == Loop::kHalves) {
      const auto* halves = reinterpret_cast<const F16*>(right);
      step(left, [&](int v) HWY_ATTR { return load(halves + (v * kLanes)); });
      step(left + Left::kDepthStride,
           [&](int v) HWY_ATTR { return load(halves + kPanelWidth + (v * kLanes)); });
    } else {
      for_each_sum([&](int row, int v, Vector& sum) HWY_ATTR {
        Vector odd = zeros();
        sum = hn::ReorderWidenMulAccumulate(
            kFloats, hn::BitCast(kPairs, hn::Set(kWords, left[row * Left::kRowStride])),
            hn::BitCast(kPairs, column(v)), sum, odd);
        sum = hn::RearrangeToOddPlusEven(sum, odd);
      });
    }
    left += kLeftWords<kLoop> * Left::kDepthStride;
    right += kPanelWidth;
    prefetch += tile.prefetch_stride;
  }
  for_each_sum([&](int row, int v, Vector& sum) HWY_ATTR { store(sum, place(row, v)); });
}

/// Prefetches a tile of the output, which is seldom in cache, while that tile is computed.
HWY_INLINE void prefetch_tile(const Matrix& out, int64_t first_row, int64_t column) {
  with_type(out.dtype, [&]<typename T>(T) HWY_ATTR {
    for (int64_t row = first_row; row < std::min(first_row + kTileRows, out.rows); ++row) {
      for (int64_t at = 0; at < kPanelWidth; at += 64 / sizeof(T))
        hwy::Prefetch(out.row<T>(row) + column + at);
    }
  });
}

template <Loop kLoop, typename Left>
void multiply_block(Left& left, const Right& right, int64_t words, const Block& block,
                    const Matrix& out, float* sums) {
  const bool widens = right.packed == nullptr;
  const int64_t whole = widens ? widening::kWordsOfBlock : 1;
  const int64_t most = 2 * block.rows <= kBlockRows ? 2 * kBlockWords : kBlockWords;
  const int64_t slice = ceil_div(words / whole, ceil_div(words, most)) * whole;
  uint32_t* widened = own_workspace().widened;
  // Each tile prefetches its share of the next panel, which keeps memory busy while they compute.
  const int64_t share = widens ? 0 : ceil_div(kPanelWidth, ceil_div(block.rows, kTileRows));
  for (int64_t word = 0; word < words; word += slice) {
    const int64_t count = std::min(slice, words - word);
    left.copy(block, word, count);
    for (int64_t column = 0; column < block.columns; column += kPanelWidth) {
      const int64_t line = block.first_column + column;
      if (widens) widening::widen_panel<kPanelWidth>(right.quantized, line, word, count, widened);
      const uint32_t* panel =
          widens ? widened : right.packed + (line * words) + (word * kPanelWidth);
      const uint32_t* prefetch = widens ? panel : panel + (words * kPanelWidth);
      for (int64_t row = 0, rows = 0; row < block.rows; row += rows) {
        // Tiles of one or two rows would wait for their own sums, so all are about equal.
        rows = ceil_div(block.rows - row, ceil_div(block.rows - row, kTileRows));
        const Tile tile{left.at(row, 0), panel,    count, sums + (row * kBlockColumns) + column,
                        word > 0,        prefetch, share};
        prefetch += share * count;
        if (word + count == words)
          prefetch_tile(out, block.first_row + row, block.first_column + column);
        with_constant<kTileRows>(rows, [&](auto size) HWY_ATTR {
          multiply_tile<kLoop, Left, decltype(size)::value>(tile);
        });
      }
    }
  }
}

template <typename T>
void write_block(const float* sums, const Block& block, const Product& product) {
  const float* bias = product.bias != nullptr ? product.bias + block.first_column : nullptr;
  const bool accumulate = product.accumulate;
  for (int64_t row = 0; row < block.rows; ++row) {
    T* out = product.out.row<T>(block.first_row + row) + block.first_column;
    for_each_vector(block.columns, [&](int64_t at, int64_t count) HWY_ATTR {
      Vector value = load(sums + (row * kBlockColumns) + at, count);
      if (bias != nullptr) value = hn::Add(value, load(bias + at, count));
      if (accumulate) {
        T rounded[kLanes];
        store(value, rounded);
        value = hn::Add(load(rounded), load(out + at, count));
      }
      store(value, out + at, count);
    });
  }
}

/// Hands a product's blocks to the threads. The last ones are narrower, so that all end together.
class Blocks {
 public:
  explicit Blocks(const Matrix& out)
      : out_(out),
        across_(ceil_div(out.columns, kPanelWidth)),
        panels_(across_ * ceil_div(out.rows, kBlockRows)) {}

  [[nodiscard]] int64_t useful_threads() const { return std::min(panels_, threads_); }

  std::optional<Block> take() {
    for (int64_t first = next_; first < panels_;) {
      const int64_t count = std::min({ceil_div(panels_ - first, 2 * threads_),
                                      kBlockColumns / kPanelWidth, across_ - (first % across_)});
      if (!next_.compare_exchange_weak(first, first + count)) continue;
      const int64_t row = first / across_ * kBlockRows;
      const int64_t column = first % across_ * kPanelWidth;
      return Block{row, std::min(kBlockRows, out_.rows - row), column,
                   std::min(count * kPanelWidth, out_.columns - column)};
    }
    return {};
  }

 private:
  const Matrix& out_;
  int64_t across_;
  int64_t panels_;  // once for each kBlockRows
  int64_t threads_ = thread_count();
  std::atomic<int64_t> next_ = 0;
};

template <Loop kLoop, typename Left>
void multiply_blocks(const Operand& left, const Right& right, const Product& product) {
  const Matrix& out = product.out;
  Blocks blocks(out);
  parallel(blocks.useful_threads(), 1, [&](int64_t /*thread*/, int64_t /*end*/) HWY_ATTR {
    Left slice(left);
    float* sums = own_workspace().sums;
    while (const std::optional<Block> block = blocks.take()) {
      multiply_block<kLoop>(slice, right, words_in(left.depth, left.dtype), *block, out, sums);
      with_type(out.dtype, [&]<typename T>(T) HWY_ATTR { write_block<T>(sums, *block, product); });
    }
  });
}

template <Loop kLoop, typename T>
void multiply(const Operand& left, const Right& right, const Product& product) {
  if (left.transposed) {
    multiply_blocks<kLoop, LeftSlice<kLoop, T, true>>(left, right, product);
  } else {
    multiply_blocks<kLoop, LeftSlice<kLoop, T, false>>(left, right, product);
  }
}

void matmul(const Operand& left, const Right& right, const Product& product) {
  if (left.dtype == Dtype::kF32) {
    multiply<Loop::kFloats, float>(left, right, product);
  } else if (left.dtype == Dtype::kF16) {
    multiply<Loop::kHalves, F16>(left, right, product);
  } else {
    multiply<kNativeBf16 ? Loop::kPairs : Loop::kWidened, Bf16>(left, right, product);
  }
}

}  // namespace cohort::policy::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cohort::policy::cpu {

HWY_EXPORT(packed_size);
HWY_EXPORT(pack);
HWY_EXPORT(matmul);

int64_t packed_size(const Operand& right) { return HWY_DYNAMIC_DISPATCH(packed_size)(right); }

void pack(const Operand& right, uint32_t* packed) { HWY_DYNAMIC_DISPATCH(pack)(right, packed); }

void matmul(const Operand& left, const Right& right, const Product& product) {
  HWY_DYNAMIC_DISPATCH(matmul)(left, right, product);
}

}  // namespace cohort::policy::cpu
#endif
