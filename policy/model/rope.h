#pragma once

#include <cstdint>
#include <vector>

namespace cohort::policy {

struct Settings;

/// kNone turns nothing, for a layer without positions.
enum class RopeType : uint8_t { kNone, kDefault, kLinear, kLlama3, kYarn, kLong, kProportional };

/// The settings of rotary position embeddings. A field's comment names the types that use it.
struct RopeConfig {
  RopeType type = RopeType::kDefault;
  double theta = 10000;
  double fraction = 1;  // of each head, from its start, that is rotated
  double factor = 1;
  double turning = 1;                 // proportional: the share of the frequencies that are not 0
  double original_positions = 0;      // llama3, yarn and long
  double low_freq_factor = 0;         // llama3
  double high_freq_factor = 0;        // llama3
  double beta_fast = 32;              // yarn
  double beta_slow = 1;               // yarn
  bool truncate = true;               // yarn
  double attention_factor = 1;        // yarn and long
  std::vector<double> short_factors;  // long: these divide the frequencies,
  std::vector<double> long_factors;   // or these do,
  bool is_long = false;               // if this is set
  double query_growth = 0;  // queries gain 1 + this · log(1 + ⌊position / original_positions⌋)
  /// For each frequency, what turns it in an image's grid: 0 the position, 1 the line, 2 the
  /// column.
  std::vector<int32_t> axes;

  /// The elements of a head that are rotated.
  [[nodiscard]] int64_t width(int64_t head_dim) const {
    return static_cast<int64_t>(static_cast<double>(head_dim) * fraction);
  }
  bool operator==(const RopeConfig&) const = default;
};

/// Reads transformers' rope_parameters.
RopeConfig read_rope(const Settings& settings, int64_t head_dim, int64_t max_positions);

enum class Rotated : uint8_t { kQueries, kKeys };

/// Returns [positions, config.width(head_dim)]: each position's cosines, then its sines. The angles
/// are fp32 in every precision mode. The code is scalar, so a position's values do not depend on
/// how many are asked for.
std::vector<float> rotations(const RopeConfig& config, int64_t head_dim, int64_t positions,
                             Rotated rotated);

}  // namespace cohort::policy
