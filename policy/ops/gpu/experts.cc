#include "policy/ops/gpu/experts.h"

#include "policy/gpu.h"
#include "policy/ops/autograd.h"
#include "policy/ops/gpu/operands.h"

namespace cohort::policy::gpu {

ExpertChoices choose_experts(const at::Tensor& logits, int64_t active, bool renormalizes) {
  ExpertChoices choices{logits.new_empty({logits.size(0), active}, at::kLong),
                        logits.new_empty({logits.size(0), active}, at::kFloat)};
  launch(ChooseExperts{rows_of(logits), renormalizes, pointer_to<int64_t>(choices.experts),
                       rows_of(choices.shares)},
         logits.size(0), logits.size(1) * kPack);
  return choices;
}

Routing route(const at::Tensor& chosen, int64_t experts) {
  Routing routing{.order = chosen.new_empty({chosen.numel()}),
                  .tokens = chosen.new_empty({chosen.numel()}),
                  .places = chosen.new_empty(chosen.sizes()),
                  .ends = chosen.new_empty({experts}, at::kInt)};
  const at::Tensor counts = chosen.new_empty({experts, SortByExpert::kRuns}, at::kInt);
  launch(SortByExpert{.chosen = pointer_to<int64_t>(chosen),
                      .choices = chosen.numel(),
                      .active = chosen.size(1),
                      .counts = pointer_to<int32_t>(counts),
                      .order = pointer_to<int64_t>(routing.order),
                      .tokens = pointer_to<int64_t>(routing.tokens),
                      .places = pointer_to<int64_t>(routing.places),
                      .ends = pointer_to<int32_t>(routing.ends)},
         experts, SortByExpert::kRuns * kPack);
  return routing;
}

at::Tensor sum_rows(const at::Tensor& rows, const at::Tensor& places, const at::Tensor& weights) {
  const at::Tensor x = plain(rows);
  const at::Tensor w = plain(weights);
  const at::Tensor output = x.new_empty({w.size(0), x.size(1)});
  launch(SumRows{rows_of(x), pointer_to<int64_t>(places), rows_of(w), rows_of(output)}, w.size(0),
         x.size(1));
  return with_backward(output, {rows, weights}, [x, w, places](const at::Tensor& grad) {
    const at::Tensor dy = plain(grad);
    Grads grads = {x.new_empty(x.sizes()), w.new_empty(w.sizes())};
    launch(SumRowsBackward{rows_of(x), pointer_to<int64_t>(places), rows_of(w), rows_of(dy),
                           rows_of(grads[0]), rows_of(grads[1])},
           w.size(0), x.size(1));
    return grads;
  });
}

}  // namespace cohort::policy::gpu
