#include "policy/ops/cpu/adamw.h"

#include <atomic>

#include "policy/ops/cpu/parallel.h"
#include "policy/ops/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "policy/ops/cpu/adamw.cc"
#include <hwy/foreach_target.h>

#include "policy/ops/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cohort::policy::cpu::HWY_NAMESPACE {

template <typename Master, typename Value>
Moved update_range(const AdamWRows& rows, const AdamWConstants& step, int64_t begin, int64_t end) {
  const Vector grad_scale = splat(step.grad_scale);
  const Vector new_share1 = splat(step.new_share1);
  const Vector new_share2 = splat(step.new_share2);
  const Vector beta2 = splat(step.beta2);
  const Vector eps = splat(step.eps);
  const Vector step_size = splat(step.step_size);
  const Vector unbias2 = splat(step.unbias2);
  const Vector shrink = splat(step.shrink);
  Master* masters = rows.master.row<Master>(0) + begin;
  const Master* grads = rows.grad.row<Master>(0) + begin;
  Master* means = rows.exp_avg.row<Master>(0) + begin;
  Master* squares = rows.exp_avg_sq.row<Master>(0) + begin;
  Value* values = rows.value.row<Value>(0) + begin;

  Moved moved;
  for_each_vector(end - begin, [&](int64_t at, int64_t count) HWY_ATTR {
    const Vector grad = hn::Mul(load(grads + at, count), grad_scale);
    const Vector old_mean = load(means + at, count);
    const Vector mean = hn::MulAdd(hn::Sub(grad, old_mean), new_share1, old_mean);
    const Vector square =
        hn::MulAdd(hn::Mul(grad, new_share2), grad, hn::Mul(load(squares + at, count), beta2));
    const Vector direction = hn::Div(mean, hn::MulAdd(hn::Sqrt(square), unbias2, eps));
    const Vector before = load(masters + at, count);
    const Vector change = hn::MulAdd(direction, step_size, hn::Mul(before, shrink));
    store(mean, means + at, count);
    store(square, squares + at, count);
    store(hn::Sub(before, change), masters + at, count);
    const Vector after = load(masters + at, count);
    store(after, values + at, count);
    const auto meant = hn::Ne(change, zeros());
    moved.meant += static_cast<int64_t>(hn::CountTrue(kFloats, meant));
    moved.lost +=
        static_cast<int64_t>(hn::CountTrue(kFloats, hn::And(meant, hn::Eq(after, before))));
  });
  return moved;
}

Moved update(const AdamWRows& rows, const AdamWConstants& step, int64_t begin, int64_t end) {
  Moved moved;
  with_type(rows.value.dtype, [&]<typename Value>(Value) HWY_ATTR {
    moved = rows.master.dtype == Dtype::kF32 ? update_range<float, Value>(rows, step, begin, end)
                                             : update_range<Bf16, Value>(rows, step, begin, end);
  });
  return moved;
}

}  // namespace cohort::policy::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cohort::policy::cpu {

HWY_EXPORT(update);

Moved adamw(const AdamWRows& rows, const AdamWStep& step) {
  constexpr int64_t kGrain = 1 << 16;
  const AdamWConstants constants = step.constants();
  std::atomic<int64_t> meant = 0;
  std::atomic<int64_t> lost = 0;
  parallel(rows.master.columns, kGrain, [&](int64_t begin, int64_t end) {
    const Moved moved = HWY_DYNAMIC_DISPATCH(update)(rows, constants, begin, end);
    meant += moved.meant;
    lost += moved.lost;
  });
  return {meant, lost};
}

}  // namespace cohort::policy::cpu
#endif
