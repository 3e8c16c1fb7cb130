#include "policy/ops/quantized.h"

#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>

#include <algorithm>
#include <bit>

#include "policy/upload.h"

namespace cohort::policy {
namespace {

/// Each step rounds as bitsandbytes' does.
QuantBlock nf4_block_of(const float* weights) {
  constexpr Levels kLevels = levels_of(Quantization::kNf4);
  int32_t largest = 0;  // compared as bits, so that a NaN wins
  for (int64_t i = 0; i < QuantBlock::kWeights; ++i)
    largest = std::max(largest, std::bit_cast<int32_t>(weights[i]) & 0x7FFFFFFF);
  const float inverse = 1 / std::max(std::bit_cast<float>(largest), 1e-38F);

  std::array<int32_t, QuantBlock::kWeights> codes{};
  for (int64_t i = 0; i < QuantBlock::kWeights; ++i) {
#pragma GCC unroll 15
    for (size_t level = 1; level < kLevels.size(); ++level)
      codes[i] += weights[i] * inverse > (kLevels[level - 1] + kLevels[level]) / 2 ? 1 : 0;
  }
  QuantBlock block{.scales = static_cast<uint32_t>(largest)};
  for (size_t i = 0; i < block.codes.size(); ++i)
    block.codes[i] = static_cast<uint8_t>((codes[2 * i] << 4) | codes[(2 * i) + 1]);
  return block;
}

}  // namespace

at::Tensor quantize_to_nf4(const at::Tensor& weights) {
  const int64_t count = weights.numel() / QuantBlock::kWeights;
  at::Tensor blocks = at::empty({count * QuantBlock::kBytes}, at::kByte);
  const auto* from = weights.const_data_ptr<float>();
  auto* to = static_cast<QuantBlock*>(blocks.data_ptr());
  at::parallel_for(0, count, 256, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) to[i] = nf4_block_of(from + (i * QuantBlock::kWeights));
  });
  return blocks;
}

at::Tensor weights_of(const at::Tensor& blocks, Quantization format) {
  const auto fields = blocks.view({-1, QuantBlock::kBytes}).split(QuantBlock::kWeights / 2, 1);
  const at::Tensor codes = at::stack({fields[0].div(16, "floor"), fields[0].remainder(16)}, 2);
  const at::Tensor scales =
      fields[1].contiguous().view(format == Quantization::kNf4 ? at::kFloat : at::kBFloat16);
  const Levels levels = levels_of(format);
  return upload(at::tensor(at::ArrayRef<float>(levels)), blocks.device())
      .index_select(0, codes.flatten().to(at::kInt))
      .view({scales.numel(), -1})
      .mul_(scales.view({-1, 1}))
      .flatten();
}

}  // namespace cohort::policy
