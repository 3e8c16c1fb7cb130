#pragma once

#include <functional>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "run/config/config.h"
#include "run/config/setting.h"

namespace cohort::run {

/// Thrown by ConfigKey::read, with what the value should have been.
struct Expected : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// One config key, tied to a field.
struct ConfigKey {
  std::string name;
  std::function<void(const Setting&)> read;
  std::function<nlohmann::ordered_json()> write;
  /// Whether the key is part of the experiment, so that a resume may not change it. The other keys
  /// only say how the run is carried out, and for how long.
  bool defines_run = true;
};

/// All keys, in the order of config.yaml. They refer to `config`, and cover the rewards that it
/// has.
std::vector<ConfigKey> keys_of(Config& config);

}  // namespace cohort::run
