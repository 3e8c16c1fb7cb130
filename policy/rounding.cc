#include "policy/rounding.h"

#include <ATen/Parallel.h>

#include "base/checksum.h"

namespace cohort::policy {

Dither dither_for(Rounding rounding, at::ScalarType dtype, std::string_view name, int64_t first) {
  if (rounding == Rounding::kNearest || dtype == at::kFloat) return {};
  return {dtype == at::kHalf ? Dither::Grid::kFp16 : Dither::Grid::kBf16,
          static_cast<uint32_t>(hash_of(name) + first)};
}

void round_masters(const at::Tensor& masters, const Dither& dither, const at::Tensor& values) {
  if (dither.grid == Dither::Grid::kNone) {
    values.copy_(masters);
    return;
  }
  constexpr int64_t kChunk = 1 << 20;  // bounds the host's copy
  for (int64_t first = 0; first < masters.numel(); first += kChunk) {
    const auto chunk_of = [&](const at::Tensor& all) {
      return all.view(-1).slice(0, first, first + kChunk);
    };
    const at::Tensor chunk =
        chunk_of(masters).to(at::kCPU, at::kFloat, /*non_blocking=*/false, /*copy=*/true);
    auto* weights = chunk.data_ptr<float>();
    at::parallel_for(0, chunk.numel(), kChunk / 16, [=](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) weights[i] = dither(weights[i], first + i);
    });
    chunk_of(values).copy_(chunk);
  }
}

}  // namespace cohort::policy
