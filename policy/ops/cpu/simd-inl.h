// Vector helpers for the kernels. Highway includes this file once per instruction set.
// The kernels keep to the operations of Highway 1.0.3, which Debian 12 has.
#if defined(COHORT_SIMD_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef COHORT_SIMD_INL_H
#undef COHORT_SIMD_INL_H
#else
#define COHORT_SIMD_INL_H
#endif

#include <hwy/contrib/math/math-inl.h>
#include <hwy/highway.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <type_traits>

#include "policy/ops/cpu/matrix.h"

HWY_BEFORE_NAMESPACE();
namespace cohort::policy::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;
using Bf16 = hwy::bfloat16_t;
using F16 = hwy::float16_t;
using Floats = hn::ScalableTag<float>;
using Vector = hn::Vec<Floats>;

constexpr Floats kFloats;
constexpr int64_t kLanes = hn::MaxLanes(kFloats);

HWY_INLINE Vector splat(float value) { return hn::Set(kFloats, value); }
HWY_INLINE Vector zeros() { return hn::Zero(kFloats); }
HWY_INLINE float total(Vector sums) { return hn::GetLane(hn::SumOfLanes(kFloats, sums)); }

HWY_INLINE Vector load_whole(const float* from) { return hn::LoadU(kFloats, from); }
HWY_INLINE void store_whole(Vector value, float* to) { hn::StoreU(value, kFloats, to); }

#if HWY_ARCH_X86 && HWY_TARGET > HWY_AVX2
// Without F16C the compiler converts, as the emulation of an older Highway truncates.
HWY_INLINE Vector load_whole(const F16* from) {
  float wide[kLanes];
  for (int64_t i = 0; i < kLanes; ++i) wide[i] = std::bit_cast<_Float16>(from[i]);
  return load_whole(wide);
}
HWY_INLINE void store_whole(Vector value, F16* to) {
  float wide[kLanes];
  store_whole(value, wide);
  for (int64_t i = 0; i < kLanes; ++i) to[i] = std::bit_cast<F16>(static_cast<_Float16>(wide[i]));
}
#else
HWY_INLINE Vector load_whole(const F16* from) {
  return hn::PromoteTo(kFloats, hn::LoadU(hn::Rebind<F16, Floats>(), from));
}
HWY_INLINE void store_whole(Vector value, F16* to) {
  constexpr hn::Rebind<F16, Floats> kHalves;
  hn::StoreU(hn::DemoteTo(kHalves, value), kHalves, to);
}
#endif

HWY_INLINE Vector load_whole(const Bf16* from) {
  return hn::PromoteTo(kFloats, hn::LoadU(hn::Rebind<Bf16, Floats>(), from));
}
/// Rounds to the nearest, and ties to even. The conversion of an older Highway truncates.
HWY_INLINE void store_whole(Vector value, Bf16* to) {
  constexpr hn::RebindToUnsigned<Floats> kWords;
  constexpr hn::RebindToSigned<Floats> kSigned;
  constexpr hn::Rebind<uint16_t, Floats> kHalves;
  const auto bits = hn::BitCast(kWords, value);
  const auto is_odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(kWords, 1));
  const auto rounded = hn::ShiftRight<16>(hn::Add(bits, hn::Add(is_odd, hn::Set(kWords, 0x7FFF))));
  const auto result =
      hn::IfThenElse(hn::RebindMask(kWords, hn::IsNaN(value)), hn::Set(kWords, 0x7FC0), rounded);
  hn::StoreU(hn::DemoteTo(kHalves, hn::BitCast(kSigned, result)), kHalves,
             reinterpret_cast<uint16_t*>(to));
}

// Loads and stores of the first `count` lanes. The other lanes load as 0.
template <typename T>
HWY_INLINE Vector load(const T* from, int64_t count = kLanes) {
  if (count == kLanes) return load_whole(from);
  T padded[kLanes] = {};
  std::memcpy(padded, from, count * sizeof(T));
  return load_whole(padded);
}
template <typename T>
HWY_INLINE void store(Vector value, T* to, int64_t count = kLanes) {
  if (count == kLanes) {
    store_whole(value, to);
  } else {
    T padded[kLanes];
    store_whole(value, padded);
    std::memcpy(to, padded, count * sizeof(T));
  }
}

/// Calls body(offset, count) for each vector of a row. The last may be partial, and runs the same
/// instructions, so an element's result does not depend on its place.
template <typename Body>
HWY_INLINE void for_each_vector(int64_t size, const Body& body) {
  int64_t offset = 0;
  for (; offset + kLanes <= size; offset += kLanes) body(offset, kLanes);
  if (offset < size) body(offset, size - offset);
}

/// Calls body(T()), where T is the element type of `dtype`.
template <typename Body>
HWY_INLINE void with_type(Dtype dtype, const Body& body) {
  if (dtype == Dtype::kF32) {
    body(float());
  } else if (dtype == Dtype::kBf16) {
    body(Bf16());
  } else {
    body(F16());
  }
}

/// Calls body(std::integral_constant<int, count>()) for a count from 1, capped at kMax.
template <int kMax, typename Body>
HWY_INLINE void with_constant(int64_t count, const Body& body) {
  if constexpr (kMax > 1) {
    if (count < kMax) {
      with_constant<kMax - 1>(count, body);
      return;
    }
  }
  body(std::integral_constant<int, kMax>());
}

/// exp(x) for x ≤ 0. Results below 1e-26 are 0, since subnormal products are slow to multiply.
HWY_INLINE Vector exp_nonpositive(Vector x) {
  const Vector floor = splat(-60);
  const Vector result = hn::IfThenZeroElse(hn::Lt(x, floor), hn::Exp(kFloats, hn::Max(x, floor)));
  return hn::IfThenElse(hn::IsNaN(x), x, result);
}

HWY_INLINE Vector sigmoid(Vector x) {
  const Vector small = exp_nonpositive(hn::Neg(hn::Abs(x)));
  return hn::Div(hn::IfThenElse(hn::Lt(x, zeros()), small, splat(1)), hn::Add(splat(1), small));
}

/// Writes softmax(scale · row) to `probs`, which may be `row`. Returns log Σ exp(scale · row).
HWY_INLINE float softmax(const float* row, int64_t size, float scale, float* probs) {
  Vector highest = splat(-std::numeric_limits<float>::infinity());
  for_each_vector(size, [&](int64_t at, int64_t count) HWY_ATTR {
    highest = hn::Max(highest,
                      hn::IfThenElse(hn::FirstN(kFloats, count), load(row + at, count), highest));
  });
  const float peak = hn::GetLane(hn::MaxOfLanes(kFloats, highest)) * scale;
  Vector sums = zeros();
  for_each_vector(size, [&](int64_t at, int64_t count) HWY_ATTR {
    const Vector shifted = hn::Sub(hn::Mul(load(row + at, count), splat(scale)), splat(peak));
    const Vector weights = hn::IfThenElseZero(hn::FirstN(kFloats, count), exp_nonpositive(shifted));
    store(weights, probs + at, count);
    sums = hn::Add(sums, weights);
  });
  const float sum = total(sums);
  for_each_vector(size, [&](int64_t at, int64_t count) HWY_ATTR {
    store(hn::Mul(load(probs + at, count), splat(1 / sum)), probs + at, count);
  });
  return peak + std::log(sum);
}

/// Returns Σ a · b, in an order that depends on the size alone.
template <typename A, typename B>
HWY_INLINE float dot(const A* a, const B* b, int64_t size) {
  Vector sums = zeros();
  for_each_vector(size, [&](int64_t at, int64_t count) HWY_ATTR {
    sums = hn::MulAdd(load(a + at, count), load(b + at, count), sums);
  });
  return total(sums);
}

template <typename From, typename To>
HWY_INLINE void convert(const From* from, int64_t size, To* to) {
  for_each_vector(size, [&](int64_t at, int64_t count)
                            HWY_ATTR { store(load(from + at, count), to + at, count); });
}

}  // namespace cohort::policy::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
