#pragma once

#include <c10/macros/Macros.h>
#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <array>
#include <cstdint>
#include <cstring>

namespace cohort::policy::gpu {

enum class Dtype : uint8_t { kF32, kBf16, kF16 };

/// Consecutive elements that one thread loads or stores at once: 16 bytes in a 16-bit dtype.
constexpr int32_t kPack = 8;
using Pack = std::array<float, kPack>;

C10_HOST_DEVICE inline int64_t count_packs(int64_t elements) {
  return (elements + kPack - 1) / kPack;
}

/// Applies `formula` to the packs' first elements, to their second, and so on.
template <typename Formula, typename... Packs>
C10_HOST_DEVICE Pack map(const Formula& formula, const Packs&... packs) {
  Pack result;
  for (int i = 0; i < kPack; ++i) result[i] = formula(packs[i]...);
  return result;
}

C10_HOST_DEVICE inline float sum_of_squares(const Pack& pack) {
  float sum = 0;
  for (const float value : pack) sum += value * value;
  return sum;
}

/// A pack as it lies in memory. Its alignment lets the compiler move 16 bytes at a time.
template <typename Element>
struct alignas(16) StoredPack {
  std::array<Element, kPack> elements;

  C10_HOST_DEVICE static bool fits(const Element* first, int64_t count) {
    return count >= kPack && reinterpret_cast<uintptr_t>(first) % alignof(StoredPack) == 0;
  }
};

/// Loads up to `count` elements, and fills the rest of the pack with zeros.
template <typename Element>
C10_HOST_DEVICE Pack load_pack(const Element* first, int64_t count) {
  Pack pack;
  if (StoredPack<Element>::fits(first, count)) {
    const StoredPack<Element> stored = *reinterpret_cast<const StoredPack<Element>*>(first);
    for (int i = 0; i < kPack; ++i) pack[i] = stored.elements[i];
  } else {
    for (int i = 0; i < kPack; ++i) pack[i] = i < count ? static_cast<float>(first[i]) : 0;
  }
  return pack;
}

template <typename Element>
C10_HOST_DEVICE void store_pack(Element* first, int64_t count, const Pack& pack) {
  if (StoredPack<Element>::fits(first, count)) {
    StoredPack<Element> stored;
    for (int i = 0; i < kPack; ++i) stored.elements[i] = pack[i];
    *reinterpret_cast<StoredPack<Element>*>(first) = stored;
    return;
  }
  for (int i = 0; i < kPack; ++i) {
    if (i < count) first[i] = pack[i];
  }
}

/// A view of a matrix of any Dtype, whose elements are read and written as fp32.
struct Rows {
  void* data;
  Dtype dtype;
  int64_t width;
  int64_t stride;

  /// Calls `access` with a pointer to an element, in its own type.
  template <typename Access>
  // NOLINTNEXTLINE(modernize-use-nodiscard): some return nothing
  C10_HOST_DEVICE auto visit(int64_t row, int64_t i, const Access& access) const {
    const int64_t at = (row * stride) + i;
    if (dtype == Dtype::kBf16) return access(static_cast<c10::BFloat16*>(data) + at);
    if (dtype == Dtype::kF16) return access(static_cast<c10::Half*>(data) + at);
    return access(static_cast<float*>(data) + at);
  }

  [[nodiscard]] C10_HOST_DEVICE float get(int64_t row, int64_t i) const {
    return visit(row, i, [](const auto* element) -> float { return *element; });
  }

  C10_HOST_DEVICE void set(int64_t row, int64_t i, float value) const {
    visit(row, i, [&](auto* element) { *element = value; });
  }

  /// Reads the row's pack with the number `index`. Elements past the row's end are 0.
  [[nodiscard]] C10_HOST_DEVICE Pack load(int64_t row, int64_t index) const {
    return visit(row, index * kPack,
                 [&](const auto* first) { return load_pack(first, width - (index * kPack)); });
  }

  C10_HOST_DEVICE void store(int64_t row, int64_t index, const Pack& pack) const {
    visit(row, index * kPack,
          [&](auto* first) { store_pack(first, width - (index * kPack), pack); });
  }

  [[nodiscard]] C10_HOST_DEVICE Rows columns(int64_t first, int64_t count) const {
    return {visit(0, first, [](auto* element) -> void* { return element; }), dtype, count, stride};
  }

  /// Returns what set() and then get() would.
  [[nodiscard]] C10_HOST_DEVICE float rounded(float value) const {
    if (dtype == Dtype::kBf16) return c10::BFloat16(value);
    if (dtype == Dtype::kF16) return c10::Half(value);
    return value;
  }
};

/// std::bit_cast for device code.
template <typename To, typename From>
C10_HOST_DEVICE To same_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

}  // namespace cohort::policy::gpu
