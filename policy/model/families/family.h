#pragma once

#include <functional>

#include "policy/model/model_config.h"
#include "policy/model/settings.h"

namespace cohort::policy {

constexpr int64_t kMaxWidth = 1 << 20;
constexpr int64_t kMaxCount = 1 << 12;      // of layers or of heads
constexpr int64_t kMaxPositions = 1 << 24;  // fp32 tells no larger positions apart

/// A family reads its config.json as transformers does. It adds transformers' defaults for the keys
/// that a file may leave out, calls read_decoder(), and changes what it does differently.
namespace families {

ModelConfig gemma3(Settings settings);
ModelConfig gemma4(Settings settings);
ModelConfig gemma4_unified(Settings settings);
ModelConfig gpt_oss(Settings settings);
ModelConfig granite(Settings settings);
ModelConfig granite_moe(const Settings& settings);
ModelConfig granite4(Settings settings);
ModelConfig llama(const Settings& settings);
ModelConfig ministral3(Settings settings);
ModelConfig mistral(Settings settings);
ModelConfig olmo2(Settings settings);
ModelConfig olmo3(Settings settings);
ModelConfig phi3(Settings settings);
ModelConfig qwen2(Settings settings);
ModelConfig qwen2_5_vl(Settings settings);
ModelConfig qwen3(Settings settings);
ModelConfig qwen3_5(Settings settings);
ModelConfig qwen3_5_moe(Settings settings);
ModelConfig qwen3_moe(Settings settings);
ModelConfig qwen3_vl(Settings settings);
ModelConfig smollm3(Settings settings);

enum class RopeOn : uint8_t { kWholeHeads, kPartsOfHeads };

/// Reads the keys that all families share. The layers are Llama's, with no biases.
ModelConfig read_decoder(const Settings& settings, RopeOn rope_on = RopeOn::kWholeHeads);

/// RoPE's settings, which transformers 5 moved from rope_scaling to rope_parameters.
Settings rope_section(const Settings& settings);

enum class Axes : uint8_t { kInSections, kInterleaved };

/// Shares RoPE's frequencies among the three axes of an image's grid, as mrope_section counts them.
void read_axes(const Settings& settings, ModelConfig& model, Axes order,
               const std::vector<int32_t>& by_default);

/// Gives attention's four projections a bias if attention_bias is set.
void read_attention_bias(const Settings& settings, ModelConfig& model);

/// Reads how many experts a layer has, and how many of them a token takes. transformers takes the
/// first as num_experts or num_local_experts.
ExpertsConfig read_experts(const Settings& settings, int64_t count, int64_t active, int64_t size);

/// Returns a list that has an entry for each layer.
template <typename Entry>
std::vector<Entry> read_by_layer(const Settings& settings, const std::string& key,
                                 const ModelConfig& model) {
  auto entries = settings.get<std::vector<Entry>>(key);
  if (entries.size() < model.layers.size()) settings.refuse(key, "each layer needs an entry");
  entries.resize(model.layers.size());
  return entries;
}

/// Gives sliding_window to the layers that layer_types marks. Without that list, `by_default` picks
/// them by their number. A null window is none.
void read_windows(const Settings& settings, ModelConfig& model,
                  const std::function<bool(int64_t)>& by_default);

/// Gives a layer Gemma's norms: on both sides of each branch, and on each head's query and key.
void use_sandwich_norms(LayerConfig& layer);

/// For a family whose windowed layers have a RoPE of their own. Call it after read_windows().
/// `windowed_theta` is for a file that gives only the full layers' settings.
void read_rope_by_layer_type(const Settings& settings, ModelConfig& model, double windowed_theta);

}  // namespace families
}  // namespace cohort::policy
