#include "policy/model/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "policy/model/settings.h"

namespace cohort::policy {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

/// How far a frequency is slowed down by `factor`: 0 keeps it, and 1 divides it.
double stretch(const RopeConfig& config, double width, double pair, double frequency) {
  switch (config.type) {
    case RopeType::kNone:
    case RopeType::kDefault:
    case RopeType::kLong:
      return 0;
    case RopeType::kLinear:
    case RopeType::kProportional:
      return 1;
    case RopeType::kLlama3: {
      const double turns = config.original_positions * frequency / kTurn;
      if (turns <= config.low_freq_factor) return 1;
      if (turns >= config.high_freq_factor) return 0;
      return (config.high_freq_factor - turns) / (config.high_freq_factor - config.low_freq_factor);
    }
    case RopeType::kYarn: {
      const auto pair_with = [&](double turns) {
        return width / 2 * std::log(config.original_positions / (turns * kTurn)) /
               std::log(config.theta);
      };
      const double fast = pair_with(config.beta_fast);
      const double slow = pair_with(config.beta_slow);
      const double first = std::max(config.truncate ? std::floor(fast) : fast, 0.0);
      const double last = std::min(config.truncate ? std::ceil(slow) : slow, width - 1);
      return std::clamp((pair - first) / (last == first ? 1e-3 : last - first), 0.0, 1.0);
    }
  }
  return 0;
}

double frequency_of(const RopeConfig& config, int64_t pair, int64_t pairs) {
  if (config.type == RopeType::kNone) return 0;
  const auto index = static_cast<double>(pair);
  if (index >= std::floor(config.turning * static_cast<double>(pairs))) return 0;
  const double base = std::pow(config.theta, -index / static_cast<double>(pairs));
  if (config.type == RopeType::kLong)
    return base / (config.is_long ? config.long_factors : config.short_factors)[pair];
  return std::lerp(base, base / config.factor,
                   stretch(config, static_cast<double>(2 * pairs), index, base));
}

void read_yarn(const Settings& rope, RopeConfig& config) {
  config.beta_fast = rope.positive("beta_fast", 32);
  config.beta_slow = rope.positive("beta_slow", 1);
  config.truncate = rope.get<bool>("truncate", true);
  const auto gain = [&](double mscale) {
    return config.factor <= 1 ? 1 : (0.1 * mscale * std::log(config.factor)) + 1;
  };
  const auto mscale = rope.get<double>("mscale", 0);
  const auto mscale_all = rope.get<double>("mscale_all_dim", 0);
  const bool both = mscale != 0 && mscale_all != 0;
  config.attention_factor =
      rope.positive("attention_factor", both ? gain(mscale) / gain(mscale_all) : gain(1));
}

void read_long_rope(const Settings& rope, int64_t pairs, RopeConfig& config) {
  const auto read_factors = [&](const std::string& key) {
    auto factors = rope.get<std::vector<double>>(key);
    if (std::ssize(factors) != pairs || std::ranges::min(factors) <= 0)
      rope.refuse(key, fmt::format("it must hold {} numbers above 0", pairs));
    return factors;
  };
  config.short_factors = read_factors("short_factor");
  config.long_factors = read_factors("long_factor");
  const double growth =
      std::log(std::max(1.0, config.factor)) / std::log(config.original_positions);
  config.attention_factor = rope.positive("attention_factor", std::sqrt(1 + growth));
}

}  // namespace

RopeConfig read_rope(const Settings& settings, int64_t head_dim, int64_t max_positions) {
  RopeConfig config{.theta = settings.positive("rope_theta", 10000),
                    .fraction = settings.positive("partial_rotary_factor", 1)};
  const std::string type_key = settings.has("rope_type") ? "rope_type" : "type";
  const auto type = settings.get<std::string>(type_key, "default");
  if (type == "proportional" && config.fraction <= 1) {
    return {.type = RopeType::kProportional,
            .theta = config.theta,
            .factor = settings.positive("factor", 1),
            .turning = config.fraction};
  }
  if (config.fraction > 1 || config.width(head_dim) == 0 || config.width(head_dim) % 2 != 0)
    settings.refuse("partial_rotary_factor", "it must pick an even number of a head's elements");
  if (type == "default" || type == "mrope") return config;

  const auto context = static_cast<double>(max_positions);
  config.original_positions = settings.positive("original_max_position_embeddings", context);
  if (type == "linear") {
    config.type = RopeType::kLinear;
    config.factor = settings.positive("factor");
  } else if (type == "llama3") {
    config.type = RopeType::kLlama3;
    config.factor = settings.positive("factor");
    config.low_freq_factor = settings.positive("low_freq_factor");
    config.high_freq_factor = settings.positive("high_freq_factor");
  } else if (type == "yarn") {
    config.type = RopeType::kYarn;
    config.factor = settings.positive("factor", context / config.original_positions);
    read_yarn(settings, config);
  } else if (type == "longrope") {
    config.type = RopeType::kLong;
    config.factor = settings.positive("factor", context / config.original_positions);
    read_long_rope(settings, config.width(head_dim) / 2, config);
  } else {
    settings.refuse(
        type_key, "cohort supports only default, linear, proportional, llama3, yarn and longrope");
  }
  return config;
}

std::vector<float> rotations(const RopeConfig& config, int64_t head_dim, int64_t positions,
                             Rotated rotated) {
  const int64_t pairs = config.width(head_dim) / 2;
  std::vector<float> frequencies(pairs);
  for (int64_t pair = 0; pair < pairs; ++pair)
    frequencies[pair] = static_cast<float>(frequency_of(config, pair, pairs));
  const bool grows = rotated == Rotated::kQueries && config.query_growth != 0;
  std::vector<float> table(positions * 2 * pairs);
  for (int64_t position = 0; position < positions; ++position) {
    const double periods = grows ? static_cast<double>(position) / config.original_positions : 0;
    const auto gain = static_cast<float>(
        config.attention_factor * (1 + (config.query_growth * std::log1p(std::floor(periods)))));
    float* row = &table[position * 2 * pairs];
    for (int64_t pair = 0; pair < pairs; ++pair) {
      const float angle = static_cast<float>(position) * frequencies[pair];
      row[pair] = gain * std::cos(angle);
      row[pairs + pair] = gain * std::sin(angle);
    }
  }
  return table;
}

}  // namespace cohort::policy
