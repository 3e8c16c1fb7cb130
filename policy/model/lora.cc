#include "policy/model/lora.h"

#include "base/errors.h"
#include "policy/model/settings.h"

namespace cohort::policy {
namespace {

/// PEFT gains variants with every version, so only settings known to be harmless may be on.
void refuse_variants(const Settings& settings) {
  static const std::set<std::string> understood = {"auto_mapping",
                                                   "base_model_name_or_path",
                                                   "bias",
                                                   "ensure_weight_tying",
                                                   "eva_config",
                                                   "exclude_modules",
                                                   "fan_in_fan_out",
                                                   "inference_mode",
                                                   "init_lora_weights",
                                                   "layers_pattern",
                                                   "layers_to_transform",
                                                   "lora_alpha",
                                                   "lora_dropout",
                                                   "megatron_core",
                                                   "peft_type",
                                                   "peft_version",
                                                   "qalora_group_size",
                                                   "r",
                                                   "revision",
                                                   "runtime_config",
                                                   "target_modules",
                                                   "task_type",
                                                   "use_rslora"};
  const std::string reason = fmt::format("cohort computes only plain LoRA. {}", kMergeRemedy);
  for (const auto& [key, value] : settings.values.items()) {
    if (!understood.contains(key) && !value.empty() && value != false) settings.refuse(key, reason);
  }
  const auto require = [&](const std::string& key, const std::vector<nlohmann::json>& harmless) {
    if (settings.has(key) && std::ranges::count(harmless, settings.values[key]) == 0)
      settings.refuse(key, reason);
  };
  require("peft_type", {"LORA"});
  require("bias", {"none"});
  // PiSSA and similar methods change the base weights as the adapter loads.
  require("init_lora_weights", {true, false, "gaussian", "eva", "orthogonal"});
}

}  // namespace

LoraConfig read_adapter_config(const std::filesystem::path& folder,
                               const std::set<std::string>& factors, int64_t layers) {
  const Settings settings = read_model_json(folder / kAdapterConfig);
  refuse_variants(settings);
  LoraConfig config{.rank = settings.size("r", 1 << 12),
                    .alpha = settings.positive("lora_alpha"),
                    .targets = {},
                    .rslora = settings.get<bool>("use_rslora", false)};
  for (size_t index = 0; index < kProjections.size(); ++index) {
    std::vector<std::string> absent;
    for (int64_t layer = 0; layer < layers; ++layer) {
      const std::string module = fmt::format("model.layers.{}.{}.{}", layer,
                                             index < 4 ? "self_attn" : "mlp", kProjections[index]);
      if (!factors.contains(module + ".lora_A.weight")) absent.push_back(module);
    }
    if (std::ssize(absent) == layers) continue;
    config.targets.emplace_back(kProjections[index]);
    std::ranges::copy(absent, std::back_inserter(config.excluded));
  }
  if (config.targets.empty()) {
    throw BadInput(
        fmt::format("The adapter in {} holds no factor of a block's projection.", folder.string()));
  }
  return config;
}

void write_adapter_config(const std::filesystem::path& folder, const LoraConfig& config,
                          const std::string& base, const std::string& revision) {
  nlohmann::json settings = {
      {"peft_type", "LORA"},
      {"task_type", "CAUSAL_LM"},
      {"base_model_name_or_path", base},
      {"revision", revision.empty() ? nlohmann::json() : nlohmann::json(revision)},
      {"r", config.rank},
      {"lora_alpha", config.alpha},
      {"lora_dropout", 0.0},
      {"target_modules", config.targets}};
  if (config.rslora) settings["use_rslora"] = true;
  if (!config.excluded.empty()) settings["exclude_modules"] = config.excluded;
  write_json(folder / kAdapterConfig, settings);
}

}  // namespace cohort::policy
