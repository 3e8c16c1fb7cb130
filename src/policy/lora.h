#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace cohort::policy {

/// A block's matrices, in the order that the decoder stacks them.
constexpr std::array<std::string_view, 7> kProjections = {
    "q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"};

constexpr const char* kAdapterConfig = "adapter_config.json";
constexpr const char* kAdapterWeights = "adapter_model.safetensors";
constexpr const char* kPeftPrefix = "base_model.model.";  // of each name in that file

/// A target's output gains (alpha / rank) · B · A · input, and only A and B train.
struct LoraConfig {
  int64_t rank = 0;  // 0: there is no adapter
  double alpha = 32;
  std::vector<std::string> targets{kProjections.begin(), kProjections.end()};  // in that order

  [[nodiscard]] double scale() const { return alpha / static_cast<double>(rank); }
  [[nodiscard]] bool adapts(std::string_view projection) const {
    return rank > 0 && std::ranges::count(targets, projection) > 0;
  }
  bool operator==(const LoraConfig&) const = default;
};

/// Reads a PEFT adapter's settings. Throws std::invalid_argument for any variant of plain LoRA.
LoraConfig read_adapter_config(const std::filesystem::path& folder);

/// `base` is the hub id or the folder of the model that the adapter belongs to, and `revision` is
/// its commit on the hub, or empty.
void write_adapter_config(const std::filesystem::path& folder, const LoraConfig& config,
                          const std::string& base, const std::string& revision);

}  // namespace cohort::policy
