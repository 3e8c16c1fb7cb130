#include "policy/block/adapters.h"

#include <ATen/ops/block_diag.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>

namespace cohort::policy {

void fuse_adapters(const BlockStacks& stacks, double scale, const Ops& ops, UnitWeights& weights) {
  using enum LoraFactor;
  for (const Stack& stack : stacks.all()) {
    std::vector<at::Tensor> all_a;
    std::vector<at::Tensor> all_b;
    for (size_t part = 0; part < stack.projections.size(); ++part) {
      const size_t projection = stack.first_projection + part;
      if (const at::Tensor& a = weights[factor_role(projection, kA)].value; a.defined()) {
        all_a.push_back(a);
        all_b.push_back(weights[factor_role(projection, kB)].value.mul(scale));
      } else {  // its rows of B are all zeros
        all_b.push_back(at::empty({stack.projections[part].outputs, 0},
                                  at::device(ops.device()).dtype(ops.dtype())));
      }
    }
    if (all_a.empty()) continue;
    for (const auto& [factor, value] :
         {std::pair(kA, at::cat(all_a)), {kB, at::block_diag(all_b)}}) {
      weights[fused_factor_role(stack.first_projection, factor)] = {
          .value = value, .packed = ops.pack(value, OperandFormat::kPlain)};
    }
  }
}

void differentiate_adapters(const BlockStacks& stacks, double scale, UnitWeights& weights,
                            const std::function<void()>& backward) {
  for (const Stack& stack : stacks.all()) {
    Weight& fused = weights[fused_factor_role(stack.first_projection, LoraFactor::kB)];
    if (fused.value.defined()) fused.grad = fused.value.new_zeros(fused.value.sizes(), at::kFloat);
  }
  backward();
  for (const Stack& stack : stacks.all()) {
    const at::Tensor& fused =
        weights[fused_factor_role(stack.first_projection, LoraFactor::kB)].grad;
    int64_t row = 0;
    int64_t column = 0;
    for (size_t part = 0; part < stack.projections.size(); ++part) {
      const at::Tensor& own =
          weights[factor_role(stack.first_projection + part, LoraFactor::kB)].grad;
      if (own.defined()) {
        // ATen's add(alpha) fuses the multiply for only some elements, which threads would change.
        own.add_(fused.narrow(0, row, own.size(0)).narrow(1, column, own.size(1)).mul(scale));
        column += own.size(1);
      }
      row += stack.projections[part].outputs;
    }
  }
}

}  // namespace cohort::policy
