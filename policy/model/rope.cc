#include "policy/model/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace cohort::policy {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

/// How far a frequency is slowed down by `factor`: 0 keeps it, and 1 divides it.
double stretch(const RopeConfig& config, double head_dim, double pair, double frequency) {
  switch (config.type) {
    case RopeType::kDefault:
      return 0;
    case RopeType::kLinear:
      return 1;
    case RopeType::kLlama3: {
      const double turns = config.original_positions * frequency / kTurn;
      if (turns <= config.low_freq_factor) return 1;
      if (turns >= config.high_freq_factor) return 0;
      return (config.high_freq_factor - turns) / (config.high_freq_factor - config.low_freq_factor);
    }
    case RopeType::kYarn: {
      const auto pair_with = [&](double turns) {
        return head_dim / 2 * std::log(config.original_positions / (turns * kTurn)) /
               std::log(config.theta);
      };
      const double fast = pair_with(config.beta_fast);
      const double slow = pair_with(config.beta_slow);
      const double first = std::max(config.truncate ? std::floor(fast) : fast, 0.0);
      const double last = std::min(config.truncate ? std::ceil(slow) : slow, head_dim - 1);
      return std::clamp((pair - first) / (last == first ? 1e-3 : last - first), 0.0, 1.0);
    }
  }
  return 0;
}

}  // namespace

std::vector<float> rotations(const RopeConfig& config, int64_t head_dim,
                             std::span<const int32_t> positions) {
  const int64_t pairs = head_dim / 2;
  const auto gain = static_cast<float>(config.attention_factor);
  std::vector<float> table(positions.size() * head_dim);
  for (int64_t pair = 0; pair < pairs; ++pair) {
    const auto index = static_cast<double>(pair);
    const double base = std::pow(config.theta, -index / static_cast<double>(pairs));
    const auto frequency = static_cast<float>(std::lerp(
        base, base / config.factor, stretch(config, static_cast<double>(head_dim), index, base)));
    float* row = table.data();
    for (const int32_t position : positions) {
      const float angle = static_cast<float>(position) * frequency;
      row[pair] = gain * std::cos(angle);
      row[pairs + pair] = gain * std::sin(angle);
      row += head_dim;
    }
  }
  return table;
}

}  // namespace cohort::policy
