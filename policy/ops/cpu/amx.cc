#include "policy/ops/cpu/amx.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <immintrin.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <memory>
#include <numeric>

#include "policy/ops/cpu/parallel.h"

#define COHORT_AMX __attribute__((target("amx-tile,amx-bf16,avx512bf16,avx512bw,avx512vl")))

// NOLINTBEGIN(portability-simd-intrinsics)
namespace cohort::policy::cpu::amx {
namespace {

// A tile register holds 16 × 16 words, and a word is two bf16 that are neighbours in depth. A left
// tile is [lines, words] and a right one is [words, lines]. One instruction adds their product to a
// tile of fp32 sums, each of which depends on its own two lines alone.
//
// An operand is packed into panels of 32 lines. A panel is a run of steps along the depth, and a
// step is two tiles. So a left panel times a right one has four tiles of sums, and each step loads
// the other four registers.
constexpr int64_t kSide = 16;
constexpr int64_t kPanelLines = 2 * kSide;
constexpr int64_t kStepDepth = 2 * kSide;
constexpr int64_t kRowBytes = 64;
constexpr int64_t kBlockSteps = 256;  // the left panels of a block, which take 512 KiB

struct alignas(kRowBytes) Tile {
  __m512i rows[kSide];
};
using Step = std::array<Tile, 2>;

/// The first `count` of 16 or 32 lanes.
uint32_t first_lanes(int64_t count) {
  return static_cast<uint32_t>((uint64_t{1} << std::clamp<int64_t>(count, 0, 32)) - 1);
}

/// Four perfect shuffles of the rows.
COHORT_AMX inline Tile transposed(Tile tile) {
  const __m512i low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
  const __m512i high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
#pragma GCC unroll 4
  for (int round = 0; round < 4; ++round) {
    const Tile from = tile;
#pragma GCC unroll 8
    for (int64_t i = 0; i < kSide / 2; ++i) {
      tile.rows[2 * i] = _mm512_permutex2var_epi32(from.rows[i], low, from.rows[i + 8]);
      tile.rows[(2 * i) + 1] = _mm512_permutex2var_epi32(from.rows[i], high, from.rows[i + 8]);
    }
  }
  return tile;
}

/// Reads a tile as it lies, with zeros past the edges: a right one if the operand is transposed.
COHORT_AMX inline Tile read_tile(const Operand& source, int64_t line, int64_t depth) {
  const auto* data = static_cast<const uint16_t*>(source.data);
  const auto at_depth = [&](int64_t k) COHORT_AMX {
    const uint32_t lanes = k < source.depth ? first_lanes(source.lines - line) : 0;
    return _mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16(lanes, data + (k * source.lines) + line));
  };
  Tile tile;
#pragma GCC unroll 16
  for (int64_t i = 0; i < kSide; ++i) {
    if (source.transposed) {
      tile.rows[i] = _mm512_or_si512(at_depth(depth + (2 * i)),
                                     _mm512_slli_epi32(at_depth(depth + (2 * i) + 1), 16));
    } else {
      const uint32_t lanes = line + i < source.lines ? first_lanes(source.depth - depth) : 0;
      tile.rows[i] = _mm512_maskz_loadu_epi16(lanes, data + ((line + i) * source.depth) + depth);
    }
  }
  return tile;
}

/// A range of panels.
struct Range {
  int64_t begin;
  int64_t end;

  [[nodiscard]] int64_t size() const { return end - begin; }
};

/// One of `parts` even parts of `count`.
Range part_of(int64_t count, int64_t part, int64_t parts) {
  return {part * count / parts, (part + 1) * count / parts};
}

/// Brings one panel into the L2 cache while another is used. It reads eight parts of it in turn,
/// since memory serves those almost twice as fast as one.
class Prefetcher {
 public:
  static constexpr int64_t kParts = 8;
  static constexpr int64_t kRoundsPerStep = sizeof(Step) / kRowBytes / kParts;

  Prefetcher(const void* panel, int64_t steps)
      : next_(static_cast<const char*>(panel)),
        part_bytes_(steps * kRoundsPerStep * kRowBytes),
        end_(next_ + part_bytes_) {}

  void advance(int64_t rounds) {
    for (; rounds > 0 && next_ < end_; --rounds, next_ += kRowBytes) {
      for (int64_t part = 0; part < kParts; ++part)
        _mm_prefetch(next_ + (part * part_bytes_), _MM_HINT_T1);
    }
  }

 private:
  const char* next_;
  int64_t part_bytes_;
  const char* end_;
};

/// Packs some panels, the first of them at `packed`. It reads along the rows of memory, whichever
/// way the operand lies.
COHORT_AMX void pack_panels(Operand source, Range panels, bool is_right, Step* packed) {
  const auto* data = static_cast<const uint16_t*>(source.data);
  const int64_t steps = ceil_div(source.depth, kStepDepth);
  const auto pack_step = [&](int64_t panel, int64_t step) COHORT_AMX {
    for (int64_t half = 0; half < 2; ++half) {
      const Tile tile =
          read_tile(source, (panel * kPanelLines) + (half * kSide), step * kStepDepth);
      packed[((panel - panels.begin) * steps) + step][half] =
          source.transposed == is_right ? tile : transposed(tile);
    }
  };
  if (source.transposed) {
    for (int64_t step = 0; step < steps; ++step) {
      for (int64_t k = (step + 1) * kStepDepth; k < (step + 2) * kStepDepth; ++k) {
        for (int64_t panel = panels.begin; panel < panels.end; ++panel)
          _mm_prefetch(data + (k * source.lines) + (panel * kPanelLines), _MM_HINT_T1);
      }
      for (int64_t panel = panels.begin; panel < panels.end; ++panel) pack_step(panel, step);
    }
    return;
  }
  for (int64_t panel = panels.begin; panel < panels.end; ++panel) {
    Prefetcher next(data + ((panel + 1) * kPanelLines * source.depth),
                    panel + 1 < panels.end ? steps : 0);
    for (int64_t step = 0; step < steps; ++step) {
      next.advance(Prefetcher::kRoundsPerStep);
      pack_step(panel, step);
    }
  }
}

/// Gives this thread's tile registers their shape, which other libraries may change.
COHORT_AMX void configure_tiles() {
  static constexpr struct {
    std::array<uint8_t, 16> palette{1};
    std::array<uint16_t, 16> row_bytes{64, 64, 64, 64, 64, 64, 64, 64};
    std::array<uint8_t, 16> rows{16, 16, 16, 16, 16, 16, 16, 16};
  } kShapes;
  _tile_loadconfig(&kShapes);
}

using Sums = float[kPanelLines][kPanelLines];

COHORT_AMX inline void multiply_panels(const Step* left, const Step* right, int64_t steps,
                                       Prefetcher& next_right, int64_t pace, Sums& sums) {
  asm volatile("" ::: "memory");  // GCC does not know that tile instructions touch memory
  _tile_zero(0);
  _tile_zero(1);
  _tile_zero(2);
  _tile_zero(3);
  for (int64_t step = 0; step < steps; ++step) {
    _tile_stream_loadd(4, left[step].data(), kRowBytes);
    _tile_loadd(6, right[step].data(), kRowBytes);
    _tile_dpbf16ps(0, 4, 6);
    _tile_loadd(7, &right[step][1], kRowBytes);
    _tile_dpbf16ps(1, 4, 7);
    _tile_stream_loadd(5, &left[step][1], kRowBytes);
    _tile_dpbf16ps(2, 5, 6);
    _tile_dpbf16ps(3, 5, 7);
    next_right.advance(pace);
  }
  _tile_stored(0, &sums[0][0], sizeof(sums[0]));
  _tile_stored(1, &sums[0][kSide], sizeof(sums[0]));
  _tile_stored(2, &sums[kSide][0], sizeof(sums[0]));
  _tile_stored(3, &sums[kSide][kSide], sizeof(sums[0]));
  asm volatile("" ::: "memory");
}

void prefetch_output(const Matrix& out, int64_t first_row, int64_t column) {
  const int64_t size = out.dtype == Dtype::kF32 ? 4 : 2;
  for (int64_t row = first_row; row < std::min(first_row + kPanelLines, out.rows); ++row) {
    const char* begin =
        static_cast<const char*>(out.data) + (((row * out.columns) + column) * size);
    for (int64_t at = 0; at < kPanelLines * size; at += kRowBytes)
      _mm_prefetch(begin + at, _MM_HINT_T1);
  }
}

COHORT_AMX inline __m256i rounded(__m512 floats) {
  return reinterpret_cast<__m256i>(_mm512_cvtneps_pbh(floats));
}

COHORT_AMX inline __m512 widened(__m256i halves) {
  return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(halves), 16));
}

COHORT_AMX void write_sums(const Sums& sums, int64_t first_row, int64_t first_column,
                           Product product) {
  const Matrix& out = product.out;
  for (int64_t row = 0; row < std::min(kPanelLines, out.rows - first_row); ++row) {
    for (int64_t at = 0; at < kPanelLines; at += kSide) {
      const int64_t column = first_column + at;
      const auto lanes = static_cast<__mmask16>(first_lanes(out.columns - column));
      __m512 value = _mm512_load_ps(&sums[row][at]);
      if (product.bias != nullptr) value += _mm512_maskz_loadu_ps(lanes, product.bias + column);
      if (out.dtype == Dtype::kF32) {
        float* to = out.row<float>(first_row + row) + column;
        if (product.accumulate) value += _mm512_maskz_loadu_ps(lanes, to);
        _mm512_mask_storeu_ps(to, lanes, value);
      } else {
        uint16_t* to = out.row<uint16_t>(first_row + row) + column;
        if (product.accumulate)
          value = widened(rounded(value)) + widened(_mm256_maskz_loadu_epi16(lanes, to));
        _mm256_mask_storeu_epi16(to, lanes, rounded(value));
      }
    }
  }
}

/// Packs some left panels, which stay in this thread's L2 cache while some right ones pass.
COHORT_AMX void multiply_block(const Operand& left, const Step* right, Range rows, Range columns,
                               const Product& product) {
  const int64_t steps = ceil_div(left.depth, kStepDepth);
  const auto packed = std::make_unique_for_overwrite<Step[]>(rows.size() * steps);
  Prefetcher(right + (columns.begin * steps), steps).advance(steps * Prefetcher::kRoundsPerStep);
  pack_panels(left, rows, /*is_right=*/false, packed.get());
  const int64_t pace = ceil_div(Prefetcher::kRoundsPerStep, rows.size());
  configure_tiles();
  for (int64_t column = columns.begin; column < columns.end; ++column) {
    Prefetcher next_right(right + ((column + 1) * steps), column + 1 < columns.end ? steps : 0);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      alignas(kRowBytes) Sums sums;
      prefetch_output(product.out, row * kPanelLines, column * kPanelLines);
      multiply_panels(&packed[(row - rows.begin) * steps], right + (column * steps), steps,
                      next_right, pace, sums);
      write_sums(sums, row * kPanelLines, column * kPanelLines, product);
    }
  }
  _tile_release();
}

bool has_bf16_tiles() {
  constexpr unsigned kAmxBf16 = 1U << 22;
  unsigned unused = 0;
  unsigned features = 0;
  return __get_cpuid_count(7, 0, &unused, &unused, &unused, &features) != 0 &&
         (features & kAmxBf16) != 0;
}

}  // namespace

bool is_available() {
  constexpr int kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM
  constexpr int kTileData = 18;               // XFEATURE_XTILEDATA
  static const bool available = has_bf16_tiles() && __builtin_cpu_supports("avx512bf16") &&
                                syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
  return available;
}

int64_t packed_size(const Operand& right) {
  return ceil_div(right.lines, kPanelLines) * ceil_div(right.depth, kStepDepth) *
         int64_t{sizeof(Step) / sizeof(uint32_t)};
}

void pack(const Operand& right, uint32_t* packed) {
  const int64_t steps = ceil_div(right.depth, kStepDepth);
  const int64_t panels = ceil_div(right.lines, kPanelLines);
  parallel(panels, std::min<int64_t>(16, ceil_div(panels, thread_count())),
           [&](int64_t begin, int64_t end) {
             pack_panels(right, {begin, end}, /*is_right=*/true,
                         reinterpret_cast<Step*>(packed) + (begin * steps));
           });
}

void matmul(const Operand& left, const uint32_t* packed_right, const Product& product) {
  const int64_t steps = ceil_div(left.depth, kStepDepth);
  const int64_t down = ceil_div(left.lines, kPanelLines);
  const int64_t across = ceil_div(product.out.columns, kPanelLines);
  const int64_t blocks_down = ceil_div(down, std::max<int64_t>(4, kBlockSteps / (steps + 1)));
  // Few blocks are cut into columns too, to have as many for each thread.
  const int64_t threads = thread_count();
  const int64_t blocks_across =
      blocks_down >= 4 * threads ? 1 : std::min(across, threads / std::gcd(blocks_down, threads));
  parallel(blocks_down * blocks_across, 1, [&](int64_t block, int64_t /*end*/) {
    multiply_block(left, reinterpret_cast<const Step*>(packed_right),
                   part_of(down, block / blocks_across, blocks_down),
                   part_of(across, block % blocks_across, blocks_across), product);
  });
}

}  // namespace cohort::policy::cpu::amx
// NOLINTEND(portability-simd-intrinsics)
#endif
