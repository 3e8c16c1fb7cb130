#include "policy/lora.h"

#include <set>

#include "policy/settings.h"

namespace cohort::policy {
namespace {

/// PEFT gains variants with every version, so only settings known to be harmless may be on.
void refuse_variants(const Settings& settings) {
  static const std::set<std::string> understood = {
      "auto_mapping",   "base_model_name_or_path", "bias",
      "inference_mode", "init_lora_weights",       "lora_alpha",
      "lora_dropout",   "megatron_core",           "peft_type",
      "peft_version",   "qalora_group_size",       "r",
      "revision",       "target_modules",          "task_type"};
  for (const auto& [key, value] : settings.values.items()) {
    if (!understood.contains(key) && !value.empty() && value != false) {
      settings.refuse(key, "cohort supports only plain LoRA");
    }
  }
  settings.expect("peft_type", "LORA");
  settings.expect("bias", "none");
  // PiSSA and its kind change the base as the adapter loads.
  if (!settings.values.value("init_lora_weights", nlohmann::json(true)).is_boolean()) {
    settings.expect("init_lora_weights", "gaussian");
  }
}

}  // namespace

LoraConfig read_adapter_config(const std::filesystem::path& folder) {
  const Settings settings = read_settings(folder / kAdapterConfig);
  refuse_variants(settings);
  LoraConfig config{settings.size("r", 1 << 12), settings.positive("lora_alpha")};
  std::set<std::string> named;
  for (const auto& module : settings.get<std::vector<std::string>>("target_modules")) {
    named.insert(module.substr(module.rfind('.') + 1));
  }
  std::erase_if(config.targets, [&](const std::string& name) { return !named.contains(name); });
  if (named.empty() || config.targets.size() != named.size()) {
    settings.refuse("target_modules", "cohort adapts only the blocks' seven projections");
  }
  return config;
}

void write_adapter_config(const std::filesystem::path& folder, const LoraConfig& config,
                          const std::string& base, const std::string& revision) {
  write_json(folder / kAdapterConfig,
             {{"peft_type", "LORA"},
              {"task_type", "CAUSAL_LM"},
              {"base_model_name_or_path", base},
              {"revision", revision.empty() ? nlohmann::json() : nlohmann::json(revision)},
              {"r", config.rank},
              {"lora_alpha", config.alpha},
              {"lora_dropout", 0.0},
              {"target_modules", config.targets}});
}

}  // namespace cohort::policy
