#include "policy/ops/cpu/matmul.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <memory>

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
// Panels. Both operands are first packed into panels of [words, width], so that the inner loop
// reads memory in order. A left panel is kTileRows rows, and a right panel is kPanelWidth columns.
// A word is 32 bits along the depth: one fp32 element, or two 16-bit ones. The caller packs the
// right operand, so a weight matrix can be packed once for many products. One in four bits
// is widened a panel at a time instead, just before that is used.
//
// Tiles. One left panel times one right panel is a tile of the product, whose sums stay in
// registers. At each depth, multiply_tile() broadcasts one left element for each row, and
// multiplies it by the right panel's vectors.
//
// Blocks. A thread takes a block of tiles, and walks the depth in slices of at most kBlockWords so
// that its operands stay in cache. Each slice continues the sums of the one before, and the depth
// is never split among threads. So the order of an element's additions is always the same.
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
constexpr int64_t kBlockColumns = 192;
constexpr int64_t kBlockWords = 384;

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

/// Fills [words, kWidth] from the lines that start at `first`, with zeros past the operand's edges.
/// With kPaired, a word holds two elements that are neighbours in depth. Otherwise it holds one,
/// widened if Word is wider than T.
template <typename T, typename Word, bool kPaired, int64_t kWidth>
void pack_panel(const Operand& source, int64_t first, int64_t words, Word* HWY_RESTRICT out) {
  using Bits = hwy::MakeUnsigned<T>;
  const auto* data = static_cast<const Bits*>(source.data);
  const auto widen = [](uint32_t bits) HWY_ATTR -> Word {
    if constexpr (std::is_same_v<T, F16> && sizeof(Word) == 4) {
      return std::bit_cast<Word>(
          static_cast<float>(std::bit_cast<_Float16>(static_cast<Bits>(bits))));
    }
    return bits << (8 * (sizeof(Word) - sizeof(T)));
  };
  const auto fill = [&](int64_t begin, int64_t end, const auto& element) HWY_ATTR {
    for (int64_t word = begin; word < end; ++word) {
      for (int64_t line = 0; line < kWidth; ++line) {
        out[(word * kWidth) + line] =
            kPaired ? element(first + line, 2 * word) | element(first + line, (2 * word) + 1) << 16
                    : widen(element(first + line, word));
      }
    }
  };
  const auto by_rows = [data, depth = source.depth](int64_t line, int64_t k) -> uint32_t {
    return data[(line * depth) + k];
  };
  const auto by_columns = [data, lines = source.lines](int64_t line, int64_t k) -> uint32_t {
    return data[(k * lines) + line];
  };
  const int64_t inside = first + kWidth <= source.lines ? source.depth / (kPaired ? 2 : 1) : 0;
  if (source.transposed) {
    fill(0, inside, by_columns);
  } else {
    fill(0, inside, by_rows);
  }
  fill(inside, words, [&](int64_t line, int64_t k) -> uint32_t {
    if (line >= source.lines || k >= source.depth) return 0;
    return source.transposed ? by_columns(line, k) : by_rows(line, k);
  });
}

template <typename T, bool kPaired, int64_t kWidth, typename Word>
void pack_panels(const Operand& source, int64_t words, Word* out) {
  const int64_t grain = ceil_div(96, kWidth);
  parallel(ceil_div(source.lines, kWidth), grain, [&](int64_t begin, int64_t end) HWY_ATTR {
    for (int64_t panel = begin; panel < end; ++panel) {
      pack_panel<T, Word, kPaired, kWidth>(source, panel * kWidth, words,
                                           out + panel * words * kWidth);
    }
  });
}

int64_t packed_size(const Operand& right) {
  const int64_t lines = ceil_div(right.lines, kPanelWidth) * kPanelWidth;
  return (lines * words_in(right.depth, right.dtype)) + 1;  // the last load may reach into one more
}

void pack(const Operand& right, uint32_t* packed) {
  const int64_t words = words_in(right.depth, right.dtype);
  if (right.dtype == Dtype::kF32) {
    pack_panels<float, false, kPanelWidth>(right, words, packed);
  } else if (right.dtype == Dtype::kBf16) {
    pack_panels<Bf16, true, kPanelWidth>(right, words, packed);
  } else {
    pack_panels<F16, false, kPanelWidth>(right, 2 * words, reinterpret_cast<uint16_t*>(packed));
  }
}

/// The packed left words for each right word: two where packing widened the left operand to fp32.
template <Loop kLoop>
constexpr int64_t kLeftWords = kLoop == Loop::kWidened || kLoop == Loop::kHalves ? 2 : 1;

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

template <Loop kLoop, int kRows>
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
    const auto column = [&](int v, int skipped_bytes = 0) HWY_ATTR {
      const auto* bytes = reinterpret_cast<const uint8_t*>(right + (v * kLanes)) + skipped_bytes;
      return hn::BitCast(kWords, hn::LoadU(hn::Repartition<uint8_t, Floats>(), bytes));
    };
    const auto step = [&](const uint32_t* rows, const auto& right_vector) HWY_ATTR {
      for_each_sum([&](int row, int v, Vector& sum) HWY_ATTR {
        const Vector element = splat(std::bit_cast<float>(rows[row]));
        sum = hn::MulAdd(element, hn::BitCast(kFloats, right_vector(v)), sum);
      });
    };
    if constexpr (kLoop == Loop::kFloats) {
      step(left, column);
    } else if constexpr (kLoop == Loop::kWidened) {
      // Shifting a pair left widens its first bf16, and loading two bytes later does so for the
      // second. A mask would take a register that the sums need.
      step(left, [&](int v) HWY_ATTR { return hn::ShiftLeft<16>(column(v)); });
      step(left + kTileRows, [&](int v) HWY_ATTR { return hn::ShiftLeft<16>(column(v, 2)); });
    } else if constexpr (kLoop == Loop::kHalves) {
      const auto* halves = reinterpret_cast<const F16*>(right);
      step(left, [&](int v) HWY_ATTR { return load(halves + (v * kLanes)); });
      step(left + kTileRows,
           [&](int v) HWY_ATTR { return load(halves + kPanelWidth + (v * kLanes)); });
    } else {
      for_each_sum([&](int row, int v, Vector& sum) HWY_ATTR {
        Vector odd = zeros();
        sum =
            hn::ReorderWidenMulAccumulate(kFloats, hn::BitCast(kPairs, hn::Set(kWords, left[row])),
                                          hn::BitCast(kPairs, column(v)), sum, odd);
        sum = hn::RearrangeToOddPlusEven(sum, odd);
      });
    }
    left += kLeftWords<kLoop> * kTileRows;
    right += kPanelWidth;
    prefetch += tile.prefetch_stride;
  }
  for_each_sum([&](int row, int v, Vector& sum) HWY_ATTR { store(sum, place(row, v)); });
}

struct Block {
  int64_t first_row;
  int64_t rows;
  int64_t first_column;
  int64_t columns;
};

/// Prefetches a tile of the output, which is seldom in cache, while that tile is computed.
HWY_INLINE void prefetch_tile(const Matrix& out, int64_t first_row, int64_t column) {
  with_type(out.dtype, [&]<typename T>(T) HWY_ATTR {
    for (int64_t row = first_row; row < std::min(first_row + kTileRows, out.rows); ++row) {
      for (int64_t at = 0; at < kPanelWidth; at += 64 / sizeof(T))
        hwy::Prefetch(out.row<T>(row) + column + at);
    }
  });
}

template <Loop kLoop>
void multiply_block(const uint32_t* left, const Right& right, int64_t words, const Block& block,
                    const Matrix& out, float* sums) {
  const bool widens = right.packed == nullptr;
  const int64_t whole = widens ? widening::kWordsOfBlock : 1;
  const int64_t slice = ceil_div(words / whole, ceil_div(words, kBlockWords)) * whole;
  HWY_ALIGN uint32_t widened[(kBlockWords * kPanelWidth) + 1];
  // Each tile prefetches its share of the next panel, which keeps memory busy while they compute.
  const int64_t share = widens ? 0 : kPanelWidth / ceil_div(block.rows, kTileRows);
  for (int64_t word = 0; word < words; word += slice) {
    const int64_t count = std::min(slice, words - word);
    for (int64_t column = 0; column < block.columns; column += kPanelWidth) {
      const int64_t line = block.first_column + column;
      if (widens) widening::widen_panel<kPanelWidth>(right.quantized, line, word, count, widened);
      const uint32_t* panel =
          widens ? widened : right.packed + (line * words) + (word * kPanelWidth);
      const uint32_t* prefetch = widens ? panel : panel + (words * kPanelWidth);
      for (int64_t row = 0; row < block.rows; row += kTileRows) {
        const int64_t start = ((block.first_row + row) * words) + (word * kTileRows);
        const Tile tile{left + (start * kLeftWords<kLoop>),
                        panel,
                        count,
                        sums + (row * kBlockColumns) + column,
                        word > 0,
                        prefetch + (row / kTileRows * share * count),
                        share};
        if (word + count == words)
          prefetch_tile(out, block.first_row + row, block.first_column + column);
        with_constant<kTileRows>(block.rows - row, [&](auto rows) HWY_ATTR {
          multiply_tile<kLoop, decltype(rows)::value>(tile);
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

template <Loop kLoop, typename Element>
void multiply(const Operand& left, const Right& right, const Product& product) {
  const int64_t words = words_in(left.depth, left.dtype);
  const int64_t left_words = words * kLeftWords<kLoop>;
  const auto packed = std::make_unique_for_overwrite<uint32_t[]>(ceil_div(left.lines, kTileRows) *
                                                                 kTileRows * left_words);
  pack_panels<Element, kLoop == Loop::kPairs, kTileRows>(left, left_words, packed.get());

  // A small product gets narrower blocks, so that every thread has several.
  const Matrix& out = product.out;
  const int64_t down = ceil_div(out.rows, kBlockRows);
  const int64_t panels = down * ceil_div(out.columns, kPanelWidth) / (8L * thread_count());
  const int64_t width = std::clamp(panels * kPanelWidth, kPanelWidth, kBlockColumns);
  const int64_t across = ceil_div(out.columns, width);
  parallel(down * across, 1, [&](int64_t index, int64_t /*end*/) HWY_ATTR {
    const int64_t row = index / across * kBlockRows;
    const int64_t column = index % across * width;
    const Block block{row, std::min(kBlockRows, out.rows - row), column,
                      std::min(width, out.columns - column)};
    HWY_ALIGN float sums[kBlockRows * kBlockColumns];
    multiply_block<kLoop>(packed.get(), right, words, block, out, sums);
    with_type(out.dtype, [&]<typename T>(T) HWY_ATTR { write_block<T>(sums, block, product); });
  });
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
