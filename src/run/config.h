#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "comm/messages.h"
#include "comm/network.h"
#include "learner/options.h"
#include "policy/lora.h"
#include "policy/precision.h"
#include "rollout/options.h"

namespace cohort::run {

enum class Device : uint8_t { kAuto, kCpu };

struct RewardConfig {
  comm::RewardSource source;
  double weight = 1;
};

struct CheckpointConfig {
  int64_t every = 50;               // 0: only the last step
  std::optional<int64_t> keep = 2;  // unset: all
};

/// Every setting of a run, checked, with absolute paths. docs/config.md describes each key.
struct Config {
  std::optional<std::string> output;
  int64_t seed = 0;
  int64_t steps = 100;
  Device device = Device::kAuto;
  policy::Kernels kernels = policy::Kernels::kTuned;
  double timeout_s = 1800;
  double heartbeat_timeout_s = 15;
  std::optional<comm::HostPort> listen;
  std::string model_path;
  policy::LoraConfig lora;
  comm::DataOptions data;
  std::vector<RewardConfig> rewards;
  rollout::Options rollout;
  learner::Options learner;
  policy::Precision precision = policy::Precision::kBf16Mixed;
  CheckpointConfig checkpoint;
  std::optional<int64_t> logged_groups = 1;  // per step; unset: all

  [[nodiscard]] bool takes_workers() const { return rollout.workers > 0 || listen; }
};

/// Reads a file and `key=value` overrides, and fills in the default `output`. Throws
/// std::invalid_argument with the place, the key and the remedy.
Config load_config(const std::filesystem::path& file, const std::vector<std::string>& overrides);

/// Every setting but `output`.
std::string to_yaml(const Config& config);
Config from_yaml(const std::string& yaml);

}  // namespace cohort::run
