#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <vector>

namespace cohort::policy {

struct ModelConfig;

/// The matrices that LoRA can adapt, in all families: Llama's, other linear layers, and those of
/// experts. A run's targets are stored in this order.
constexpr std::array<std::string_view, 22> kProjections = {"q_proj",
                                                           "k_proj",
                                                           "v_proj",
                                                           "o_proj",
                                                           "gate_proj",
                                                           "up_proj",
                                                           "down_proj",
                                                           "qkv_proj",
                                                           "gate_up_proj",
                                                           "input_linear",
                                                           "output_linear",
                                                           "in_proj_qkv",
                                                           "in_proj_z",
                                                           "in_proj_b",
                                                           "in_proj_a",
                                                           "out_proj",
                                                           "shared_expert_gate",
                                                           "per_layer_input_gate",
                                                           "per_layer_projection",
                                                           "experts.gate_up_proj",
                                                           "experts.down_proj",
                                                           "router"};
constexpr size_t kLlamaProjections = 7;
constexpr const char* kAllLinear = "all-linear";

constexpr const char* kAdapterConfig = "adapter_config.json";
constexpr const char* kAdapterWeights = "adapter_model.safetensors";
constexpr const char* kPeftPrefix = "base_model.model.";  // begins each name in kAdapterWeights

/// The advice in errors about an adapter that cohort cannot train.
constexpr const char* kMergeRemedy =
    "Load the base in fp32, merge the adapter with PEFT's merge_and_unload, and train that model";

/// The entry of kProjections for a module's full name.
std::string target_of(std::string_view module);

/// LoRA's settings. The output of each target projection gains a scale · B · A · input, and only
/// the factors A and B train.
struct LoraConfig {
  int64_t rank = 0;  // 0: there is no adapter
  double alpha = 32;
  /// In the order of kProjections, or just kAllLinear. All of Llama's stand for that too, in a
  /// family that lacks some of them.
  std::vector<std::string> targets{kProjections.begin(), kProjections.begin() + kLlamaProjections};
  bool rslora = false;
  std::vector<std::string> excluded;  // full names of target modules that the adapter leaves out
  // By target, where an adapter gives the experts others than `rank` and `alpha`.
  std::map<std::string, int64_t> ranks;
  std::map<std::string, double> alphas;

  // These take a module's full name.
  [[nodiscard]] bool adapts(std::string_view module) const;
  [[nodiscard]] int64_t rank_of(std::string_view module) const;
  [[nodiscard]] double scale_of(std::string_view module) const;

  bool operator==(const LoraConfig&) const = default;
};

/// Returns `config` with all-linear spelt out for the model. Throws BadInput for a target that the
/// model lacks.
LoraConfig resolve_targets(LoraConfig config, const ModelConfig& model);

/// Reads a PEFT adapter's settings. `factors` names the adapter's tensors. The targets are inferred
/// from those names, however PEFT chose them. Throws BadInput for a variant of LoRA with other
/// arithmetic.
LoraConfig read_adapter_config(const std::filesystem::path& folder,
                               const std::set<std::string>& factors, const ModelConfig& model);

/// Writes adapter_config.json for `model.lora`. `base` is the hub id or the folder of the model
/// that the adapter belongs to, and `revision` is its commit on the hub, or empty.
void write_adapter_config(const std::filesystem::path& folder, const ModelConfig& model,
                          const std::string& base, const std::string& revision);

}  // namespace cohort::policy
