#pragma once

#include <filesystem>
#include <optional>

#include "policy/model/settings.h"
#include "policy/quantization.h"

/// How a model's folder, or an adapter's, says that its base is in four bits.
namespace cohort::policy {

/// In an adapter whose base was quantised as it loaded. PEFT's own file has no place for that.
constexpr const char* kQuantizationConfig = "quantization_config.json";

/// In the config.json of a model into which an adapter over four bits was merged.
constexpr const char* kMergedOverFourBits = "merged_over_four_bits";

/// Takes a config.json. Throws BadInput for any other format.
std::optional<Quantization> read_quantization(const Settings& settings);

std::optional<Quantization> quantization_under(const std::filesystem::path& adapter);

/// Writes kQuantizationConfig, with the arguments of transformers' BitsAndBytesConfig.
void note_nf4_under(const std::filesystem::path& adapter);

}  // namespace cohort::policy
