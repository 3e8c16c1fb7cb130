#pragma once

#include <functional>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "run/config.h"
#include "run/setting.h"

namespace cohort::run {

/// Thrown by Key::read, with what the value should have been.
struct Expected : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// One config key, tied to a field.
struct Key {
  std::string name;
  std::function<void(const Setting&)> read;
  std::function<nlohmann::ordered_json()> write;
  bool defines_run = true;  // or only how the run is carried out, and for how long
};

/// All keys, in the order of config.yaml. They refer to `config`, and cover the rewards that it
/// has.
std::vector<Key> keys_of(Config& config);

}  // namespace cohort::run
