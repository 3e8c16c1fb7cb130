#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace cohort::policy {

enum class RopeType : uint8_t { kDefault, kLinear, kLlama3, kYarn };

struct RopeConfig {
  RopeType type = RopeType::kDefault;
  double theta = 10000;
  double factor = 1;
  double original_positions = 0;  // llama3 and yarn
  double low_freq_factor = 0;     // llama3
  double high_freq_factor = 0;    // llama3
  double beta_fast = 32;          // this and the rest: yarn
  double beta_slow = 1;
  bool truncate = true;
  double attention_factor = 1;
};

/// Returns [positions, head_dim]: each position's cosines, then its sines. The angles are fp32 in
/// every precision mode, and scalar code keeps a position's values apart from its neighbours'.
std::vector<float> rotations(const RopeConfig& config, int64_t head_dim,
                             std::span<const int32_t> positions);

}  // namespace cohort::policy
