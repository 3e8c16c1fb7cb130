#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace cohort::policy {

enum class RopeType : uint8_t { kDefault, kLinear, kLlama3, kYarn };

/// The settings of rotary position embeddings. A field's comment names the types that use it.
struct RopeConfig {
  RopeType type = RopeType::kDefault;
  double theta = 10000;
  double factor = 1;
  double original_positions = 0;  // llama3 and yarn
  double low_freq_factor = 0;     // llama3
  double high_freq_factor = 0;    // llama3
  double beta_fast = 32;          // yarn
  double beta_slow = 1;           // yarn
  bool truncate = true;           // yarn
  double attention_factor = 1;    // yarn
};

/// Returns [positions, head_dim]: each position's cosines, then its sines. The angles are fp32 in
/// every precision mode. The code is scalar, so a position's values do not depend on which other
/// positions are asked for.
std::vector<float> rotations(const RopeConfig& config, int64_t head_dim,
                             std::span<const int32_t> positions);

}  // namespace cohort::policy
