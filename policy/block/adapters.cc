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
  using enum LoraFactor;
  for (const Stack& stack : stacks.all()) {
    for (const LoraFactor factor : {kA, kB}) {
      Weight& fused = weights[fused_factor_role(stack.first_projection, factor)];
      if (fused.value.defined())
        fused.grad = fused.value.new_zeros(fused.value.sizes(), at::kFloat);
    }
  }
  backward();
  for (const Stack& stack : stacks.all()) {
    const at::Tensor& all_a = weights[fused_factor_role(stack.first_projection, kA)].grad;
    const at::Tensor& all_b = weights[fused_factor_role(stack.first_projection, kB)].grad;
    int64_t row = 0;     // of B
    int64_t column = 0;  // of B, and the row of A
    for (size_t part = 0; part < stack.projections.size(); ++part) {
      const int64_t outputs = stack.projections[part].outputs;
      if (const at::Tensor& a = weights[factor_role(stack.first_projection + part, kA)].grad;
          a.defined()) {
        a.add_(all_a.narrow(0, column, a.size(0)));
        // ATen's add(alpha) fuses the multiply for only some elements, which threads would change.
        weights[factor_role(stack.first_projection + part, kB)].grad.add_(
            all_b.narrow(0, row, outputs).narrow(1, column, a.size(0)).mul(scale));
        column += a.size(0);
      }
      row += outputs;
    }
  }
}

}  // namespace cohort::policy
