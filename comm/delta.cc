#include "comm/delta.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <stdexcept>

namespace cohort::comm {
namespace {

uint16_t word_at(std::span<const uint8_t> bytes, size_t index) {
  uint16_t word = 0;
  std::memcpy(&word, &bytes[2 * index], sizeof word);
  return word;
}

/// One bit for each of the 64 words from `first` on that differs. Few do, and at random places, so
/// a branch for each word would mostly be mispredicted.
uint64_t changed_word_mask(std::span<const uint8_t> before, std::span<const uint8_t> after,
                           size_t first) {
  std::array<uint8_t, 64> differs{};
  const size_t count = std::min(differs.size(), (after.size() / 2) - first);
  for (size_t i = 0; i < count; ++i) {
    differs[i] = word_at(before, first + i) != word_at(after, first + i) ? 1 : 0;
  }
  uint64_t bits = 0;
  for (const uint64_t eight : std::bit_cast<std::array<uint64_t, 8>>(differs)) {
    bits = (bits >> 8) | ((eight * 0x0102040810204080) >> 56 << 56);  // a bit from each byte
  }
  return bits;
}

void write_varint(std::vector<uint8_t>& out, size_t value) {
  for (; value >= 0x80; value >>= 7) out.push_back(value | 0x80);
  out.push_back(value);
}

[[noreturn]] void throw_malformed_delta() {
  throw std::runtime_error("A delta of the weights is malformed.");
}

size_t read_varint(std::span<const uint8_t>& in) {
  size_t value = 0;
  for (int shift = 0; shift < 56 && !in.empty(); shift += 7) {
    const uint8_t byte = in.front();
    in = in.subspan(1);
    value |= size_t{byte & 0x7FU} << shift;
    if (byte < 0x80) return value;
  }
  throw_malformed_delta();
}

}  // namespace

std::optional<std::vector<uint8_t>> make_delta(std::span<const uint8_t> before,
                                               std::span<const uint8_t> after) {
  std::vector<uint8_t> delta;
  size_t next = 0;
  for (size_t first = 0; first < after.size() / 2; first += 64) {
    for (uint64_t bits = changed_word_mask(before, after, first); bits != 0; bits &= bits - 1) {
      const size_t index = first + std::countr_zero(bits);
      const auto change = static_cast<int16_t>(word_at(after, index) - word_at(before, index));
      write_varint(delta, index - next);
      write_varint(delta, change < 0 ? (-2 * change) - 1 : 2 * change);
      next = index + 1;
    }
    if (delta.size() >= after.size()) return {};
  }
  return delta;
}

void apply_delta(std::span<const uint8_t> delta, std::span<uint8_t> buffer) {
  for (size_t index = 0; !delta.empty(); ++index) {
    index += read_varint(delta);
    const size_t zigzag = read_varint(delta);
    if (index >= buffer.size() / 2) throw_malformed_delta();
    const uint16_t word = word_at(buffer, index) + ((zigzag >> 1) ^ -(zigzag & 1));
    std::memcpy(&buffer[2 * index], &word, sizeof word);
  }
}

}  // namespace cohort::comm
