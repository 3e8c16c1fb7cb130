#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

/// A delta is a lossless encoding of the difference between two buffers of the same, even size.
///
/// The buffers are read as 16-bit integers ("words"). For each word that changed, the delta holds
/// two numbers: how many unchanged words precede it since the last change, and new - old. The
/// second is zigzag-coded (0, -1, 1, -2, ... become 0, 1, 2, 3, ...), so that a small change of
/// either sign is a small number. Both are varints: 7 bits a byte, lowest first, with the top bit
/// set if more follow. For example, {5, 5, 5, 5} to {5, 5, 6, 4} gives the bytes 2, 2, 0, 1.
///
/// This is compact because an optimizer step leaves most bf16 weights as they were, and moves most
/// others to a neighbouring value. That changes the word by 1, and takes two bytes.
namespace cohort::comm {

/// Returns the delta from `before` to `after`, or nothing unless it is smaller than the buffer.
std::optional<std::vector<uint8_t>> make_delta(std::span<const uint8_t> before,
                                               std::span<const uint8_t> after);

/// Applies a delta in place. Throws std::runtime_error if it is truncated or out of bounds.
void apply_delta(std::span<const uint8_t> delta, std::span<uint8_t> buffer);

}  // namespace cohort::comm
