#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

/// A lossless difference of two buffers of one even size. For each 16-bit word that changed it
/// holds two varints: the words skipped since the last, and the zigzag of the change. An update
/// mostly moves a bf16 value to its neighbour, which takes two bytes.
namespace cohort::comm {

/// Returns nothing unless the delta is smaller than the buffer.
std::optional<std::vector<uint8_t>> make_delta(std::span<const uint8_t> before,
                                               std::span<const uint8_t> after);

/// Throws std::runtime_error for a delta that is cut short or leaves the buffer.
void apply_delta(std::span<const uint8_t> delta, std::span<uint8_t> buffer);

}  // namespace cohort::comm
