#include "policy/ops/cpu/adamw.h"

#include <ATen/Context.h>

#include <numeric>
#include <vector>

#include "policy/ops/cpu/parallel.h"
#include "policy/ops/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "policy/ops/cpu/adamw.cc"
#include <hwy/foreach_target.h>

#include "policy/ops/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace cohort::policy::cpu::HWY_NAMESPACE {

HWY_INLINE Vector dithered(Vector masters, Dither dither, int64_t first) {
  float lanes[kLanes];
  store(masters, lanes);
#pragma omp simd
  for (int32_t i = 0; i < kLanes; ++i) lanes[i] = dither(lanes[i], first + i);
  return load(lanes);
}

template <typename Master, typename Value>
UpdateSums<double> update_range(const AdamWRows& rows, const AdamWConstants& step, int64_t begin,
                                int64_t end) {
  const Vector grad_scale = splat(step.grad_scale);
  const Vector one_minus_beta1 = splat(step.one_minus_beta1);
  const Vector one_minus_beta2 = splat(step.one_minus_beta2);
  const Vector beta2 = splat(step.beta2);
  const Vector eps = splat(step.eps);
  const Vector step_size = splat(step.step_size);
  const Vector inverse_sqrt_bias_correction2 = splat(step.inverse_sqrt_bias_correction2);
  const Vector lr_times_decay = splat(step.lr_times_decay);
  Master* masters = rows.master.row<Master>(0) + begin;
  const Master* grads = rows.grad.row<Master>(0) + begin;
  Master* means = rows.exp_avg.row<Master>(0) + begin;
  Master* squares = rows.exp_avg_sq.row<Master>(0) + begin;
  Value* values = rows.value.row<Value>(0) + begin;

  const Dither dither = rows.dither;

  Vector attempted = zeros();
  Vector lost = zeros();
  Vector moved = zeros();
  Vector visible = zeros();
  for_each_vector(end - begin, [&](int64_t at, int64_t count) HWY_ATTR {
    const Vector grad = hn::Mul(load(grads + at, count), grad_scale);
    const Vector old_mean = load(means + at, count);
    const Vector mean = hn::MulAdd(hn::Sub(grad, old_mean), one_minus_beta1, old_mean);
    const Vector square =
        hn::MulAdd(hn::Mul(grad, one_minus_beta2), grad, hn::Mul(load(squares + at, count), beta2));
    const Vector direction =
        hn::Div(mean, hn::MulAdd(hn::Sqrt(square), inverse_sqrt_bias_correction2, eps));
    const Vector before = load(masters + at, count);
    const Vector old_value = load(values + at, count);
    const Vector change = hn::MulAdd(direction, step_size, hn::Mul(before, lr_times_decay));
    store(mean, means + at, count);
    store(square, squares + at, count);
    store(hn::Sub(before, change), masters + at, count);
    const Vector after = load(masters + at, count);
    store(dithered(after, dither, begin + at), values + at, count);

    const Vector is_meant = hn::IfThenElseZero(hn::Ne(change, zeros()), splat(1));
    const Vector movement = hn::Sub(after, before);
    attempted = hn::Add(attempted, is_meant);
    lost = hn::Add(lost, hn::IfThenElseZero(hn::Eq(after, before), is_meant));
    moved = hn::MulAdd(movement, movement, moved);
    visible = hn::MulAdd(hn::Sub(load(values + at, count), old_value), movement, visible);
  });
  return {total(attempted), total(lost), total(moved), total(visible)};
}

UpdateSums<double> update(const AdamWRows& rows, const AdamWConstants& step, int64_t begin,
                          int64_t end) {
  UpdateSums<double> sums{};
  with_type(rows.value.dtype, [&]<typename Value>(Value) HWY_ATTR {
    sums = rows.master.dtype == Dtype::kF32 ? update_range<float, Value>(rows, step, begin, end)
                                            : update_range<Bf16, Value>(rows, step, begin, end);
  });
  return sums;
}

}  // namespace cohort::policy::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace cohort::policy::cpu {

HWY_EXPORT(update);

UpdateSums<double> adamw(const AdamWRows& rows, const AdamWStep& step) {
  constexpr int64_t kGrain = 1 << 16;
  const AdamWConstants constants = step.constants();
  // Added up in order afterwards, so that the threads' timing changes no bit.
  std::vector<UpdateSums<double>> sums(ceil_div(rows.master.columns, kGrain));
  parallel(rows.master.columns, kGrain, [&](int64_t begin, int64_t end) {
    // The moments of weights without a gradient decay to subnormals, which are many times slower.
    at::Context::setFlushDenormal(true);
    sums[begin / kGrain] = HWY_DYNAMIC_DISPATCH(update)(rows, constants, begin, end);
    at::Context::setFlushDenormal(false);
  });
  return std::accumulate(sums.begin(), sums.end(), UpdateSums<double>{});
}

}  // namespace cohort::policy::cpu
#endif
