#pragma once

#include <c10/macros/Macros.h>

#include <cstdint>
#include <cstring>

namespace cohort::policy::gpu {

/// A checksum that any number of threads can share: the sum, modulo 2⁶⁴, of a hash of each 8-byte
/// word and its place. For a given place the hash is one-to-one, so damage to a single word always
/// shows. A row is kWords words.
struct Checksum {
  static constexpr int64_t kWords = 4096;

  const uint8_t* bytes;
  int64_t size;
  uint64_t* sums;  // by row

  static int64_t count_rows(int64_t size) { return (size + (8 * kWords) - 1) / (8 * kWords); }

  template <typename Team>
  C10_HOST_DEVICE void operator()(const Team& team, int64_t row) const {
    const int64_t rest = ((size + 7) / 8) - (row * kWords);
    const uint64_t sum = team.sum(rest < kWords ? rest : kWords, [&](int64_t i) {
      const int64_t place = (row * kWords) + i;
      uint64_t hash = word(place) + (static_cast<uint64_t>(place + 1) * 0x9E3779B97F4A7C15U);
      hash = (hash ^ (hash >> 30)) * 0xBF58476D1CE4E5B9U;  // SplitMix64's finaliser
      hash = (hash ^ (hash >> 27)) * 0x94D049BB133111EBU;
      return hash ^ (hash >> 31);
    });
    team.each(1, [&](int64_t) { sums[row] = sum; });
  }

  /// Zeros fill the last word.
  [[nodiscard]] C10_HOST_DEVICE uint64_t word(int64_t place) const {
    const uint8_t* first = bytes + (8 * place);
    const int64_t count = size - (8 * place);
    uint64_t value = 0;
    if (count < 8) {
      for (int64_t i = 0; i < count; ++i) value |= static_cast<uint64_t>(first[i]) << (8 * i);
    } else if (reinterpret_cast<uintptr_t>(first) % 8 == 0) {
      value = *reinterpret_cast<const uint64_t*>(first);
    } else {
      memcpy(&value, first, 8);  // which a GPU does a byte at a time
    }
    return value;
  }
};

}  // namespace cohort::policy::gpu
