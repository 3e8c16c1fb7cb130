#include "policy/ops/gpu/delta_net.h"

#include "policy/gpu.h"
#include "policy/ops/gpu/operands.h"

namespace cohort::policy::gpu {

at::Tensor step_delta_net(const at::Tensor& projected, const DeltaNetWeights& weights,
                          const at::Tensor& steps, const RecurrentStates& cache) {
  const int64_t tokens = projected.size(0);
  const auto size = [&](int64_t dim) { return static_cast<int32_t>(cache.matrices.size(dim)); };
  const at::Tensor scratch = projected.new_empty({tokens, cache.tails.size(2)}, at::kFloat);
  at::Tensor output = projected.new_empty({tokens, int64_t{size(1)} * size(3)});
  launch(DeltaNetStep{.projected = rows_of(projected),
                      .steps = pointer_to<int32_t>(steps),
                      .key_heads = static_cast<int32_t>(weights.key_heads),
                      .key_dim = size(2),
                      .value_heads = size(1),
                      .value_dim = size(3),
                      .convolution = rows_of(weights.convolution.value.squeeze(1)),
                      .log_rates = pointer_to<float>(weights.log_rates.value),
                      .step_bias = pointer_to<float>(weights.step_bias.value),
                      .norm = pointer_to<float>(weights.norm.value),
                      .eps = static_cast<float>(weights.eps),
                      .tails = rows_of(cache.tails.flatten(0, 1)),
                      .states = pointer_to<float>(cache.matrices),
                      .scratch = pointer_to<float>(scratch),
                      .out = rows_of(output)},
         tokens * weights.key_heads, output.size(1) / weights.key_heads * kPack);
  return output;
}

}  // namespace cohort::policy::gpu
