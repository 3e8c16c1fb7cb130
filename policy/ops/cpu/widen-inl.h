// Widens rows of QuantBlocks into a panel of bf16 pairs, for the matmul. Highway includes this file
// once per instruction set.
//
// A block has only 16 different values, so those are computed once, and each weight is a lookup
// of two bytes. Such lookups stay within a *part* of a vector, which has 128 bits. So each part
// takes a row of its own, and four rows' results are then transposed.

#if defined(COHORT_WIDEN_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef COHORT_WIDEN_INL_H
#undef COHORT_WIDEN_INL_H
#else
#define COHORT_WIDEN_INL_H
#endif

#include <hwy/cache_control.h>

#include "policy/ops/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cohort::policy::cpu::HWY_NAMESPACE::widening {

constexpr hn::RebindToUnsigned<Floats> kWords;
using Words = hn::Vec<decltype(kWords)>;
constexpr int kParts = kLanes / 4;
constexpr int64_t kWordsOfBlock = QuantBlock::kWeights / 2;

/// Takes each part from make(part).
template <typename Make>
HWY_INLINE Words by_part(const Make& make) {
  Words all = make(kParts - 1);
  HWY_UNROLL(3)
  for (int part = kParts - 2; part >= 0; --part)
    all = hn::IfThenElse(hn::FirstN(kWords, 4L * (part + 1)), make(part), all);
  return all;
}

/// Interleaves the elements of two vectors, within each part.
template <typename Element>
HWY_INLINE void interleave(Words a, Words b, Words& lower, Words& upper) {
  constexpr hn::Repartition<Element, Floats> kTag;
  lower =
      hn::BitCast(kWords, hn::InterleaveLower(kTag, hn::BitCast(kTag, a), hn::BitCast(kTag, b)));
  upper =
      hn::BitCast(kWords, hn::InterleaveUpper(kTag, hn::BitCast(kTag, a), hn::BitCast(kTag, b)));
}

/// Interleaves four vectors' elements, and then their pairs.
template <typename Element, typename Pair>
HWY_INLINE void interleave(Words a, Words b, Words c, Words d, Words* out) {
  Words first[2];
  Words second[2];
  interleave<Element>(a, b, first[0], first[1]);
  interleave<Element>(c, d, second[0], second[1]);
  interleave<Pair>(first[0], second[0], out[0], out[1]);
  interleave<Pair>(first[1], second[1], out[2], out[3]);
}

/// The two bytes of each level's bf16, in each part.
struct Table {
  Words low;
  Words high;
};

/// `levels` is transposed as a matrix of 4 by 4.
HWY_INLINE Table table_of(const float* levels, Words scales) {
  const auto rounded = [&](int64_t row) HWY_ATTR {  // to the nearest bf16, in a word's upper half
    const Words bits = hn::BitCast(
        kWords, hn::Mul(hn::LoadDup128(kFloats, levels + (4 * row)), hn::BitCast(kFloats, scales)));
    const Words is_odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(kWords, 1));
    return hn::Add(bits, hn::Add(is_odd, hn::Set(kWords, 0x7FFF)));
  };
  const auto merged = [](Words inside, Words outside, uint32_t mask) HWY_ATTR {
    return hn::Or(hn::And(hn::Set(kWords, mask), inside),
                  hn::AndNot(hn::Set(kWords, mask), outside));
  };
  const Words even = merged(rounded(2), hn::ShiftRight<16>(rounded(0)), 0xFFFF0000);
  const Words odd = merged(rounded(3), hn::ShiftRight<16>(rounded(1)), 0xFFFF0000);
  return {merged(even, hn::ShiftLeft<8>(odd), 0x00FF00FF),
          merged(hn::ShiftRight<8>(even), odd, 0x00FF00FF)};
}

/// Turns each part's 16 bytes of codes into 16 words, in four vectors.
HWY_INLINE void look_up(const Table& table, Words codes, Words* out) {
  const Words first = hn::And(hn::ShiftRight<4>(codes), hn::Set(kWords, 0x0F0F0F0F));
  const Words second = hn::And(codes, hn::Set(kWords, 0x0F0F0F0F));
  interleave<uint8_t, uint16_t>(
      hn::TableLookupBytes(table.low, first), hn::TableLookupBytes(table.high, first),
      hn::TableLookupBytes(table.low, second), hn::TableLookupBytes(table.high, second), out);
}

/// Widens one block of each of kLanes rows, into [kWordsOfBlock, kWidth].
template <int64_t kWidth>
HWY_INLINE void widen_blocks(const QuantBlock* const* rows, int64_t block, Quantization format,
                             const float* levels, uint32_t* HWY_RESTRICT out) {
  Words words[4][kWordsOfBlock / 4];  // by the row within a part
  for (int row = 0; row < 4; ++row) {
    const auto own = [&](int part) -> const QuantBlock& { return rows[(4 * part) + row][block]; };
    const auto table_for = [&](int half) HWY_ATTR {
      return table_of(levels, by_part([&](int part) HWY_ATTR {
                        return hn::Set(kWords, own(part).scale_bits(format, half));
                      }));
    };
    const auto codes_of = [&](int64_t half) HWY_ATTR {
      return by_part([&](int part) HWY_ATTR {
        const uint8_t* bytes = own(part).codes.data() + (16 * half);
        return hn::BitCast(kWords, hn::LoadDup128(hn::Repartition<uint8_t, Floats>(), bytes));
      });
    };
    const Table first = table_for(0);
    look_up(first, codes_of(0), words[row]);
    look_up(format == Quantization::kNf4 ? first : table_for(1), codes_of(1), words[row] + 4);
  }
  for (int64_t group = 0; group < kWordsOfBlock / 4; ++group) {
    Words by_word[4];
    interleave<uint32_t, uint64_t>(words[0][group], words[1][group], words[2][group],
                                   words[3][group], by_word);
    HWY_UNROLL(4)
    for (int word = 0; word < 4; ++word)
      hn::Store(by_word[word], kWords, out + (((4 * group) + word) * kWidth));
  }
}

/// Fills the aligned panel [words, kWidth] from the rows and the word that are given. Both numbers
/// of words are whole blocks. Past the last row, it repeats that.
template <int64_t kWidth>
HWY_NOINLINE void widen_panel(const QuantizedRows& matrix, int64_t first_row, int64_t first_word,
                              int64_t words, uint32_t* HWY_RESTRICT out) {
  const Levels in_order = levels_of(matrix.format);
  HWY_ALIGN float levels[16];
  for (size_t i = 0; i < 16; ++i) levels[i] = in_order[(i % 4 * 4) + (i / 4)];

  for (int64_t column = 0; column < kWidth; column += kLanes) {
    const QuantBlock* rows[kLanes];
    for (int64_t i = 0; i < kLanes; ++i) {
      const int64_t row = std::min(first_row + column + i, matrix.rows - 1);
      rows[i] = matrix.blocks + (row * matrix.blocks_in_row) + (first_word / kWordsOfBlock);
    }
    for (int64_t block = 0; block < words / kWordsOfBlock; ++block) {
      for (const QuantBlock* row : rows)  // those of the next panel
        hwy::Prefetch(row + (kWidth * matrix.blocks_in_row) + block);
      widen_blocks<kWidth>(rows, block, matrix.format, levels,
                           out + (block * kWordsOfBlock * kWidth) + column);
    }
  }
}

}  // namespace cohort::policy::cpu::HWY_NAMESPACE::widening
HWY_AFTER_NAMESPACE();

#endif
