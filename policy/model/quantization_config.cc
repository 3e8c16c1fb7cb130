#include "policy/model/quantization_config.h"

namespace cohort::policy {

std::optional<Quantization> read_quantization(const Settings& settings) {
  if (!settings.has("quantization_config")) return {};
  const Settings own = settings.section("quantization_config");
  if (own.get<std::string>("quant_method", "") == "mxfp4") return Quantization::kMxfp4;
  if (own.get<bool>("load_in_4bit", false) &&
      own.get<std::string>("bnb_4bit_quant_type", "") == "nf4")
    return Quantization::kNf4;
  settings.refuse("quantization_config",
                  "cohort reads only bitsandbytes' NF4, and MXFP4. Name the 16-bit original in "
                  "model.path, or in model.base if it is an adapter's base. To hold that in four "
                  "bits, set model.quantization: nf4");
}

std::optional<Quantization> quantization_under(const std::filesystem::path& adapter) {
  const std::filesystem::path file = adapter / kQuantizationConfig;
  if (!std::filesystem::exists(file)) return {};
  const Settings note{file, read_json_object(file)};
  if (note.has("llm_int8_skip_modules")) {
    note.refuse("llm_int8_skip_modules",
                "cohort would quantise those too. Set model.base to the base as bitsandbytes saves "
                "it, which the script's run has in inputs/");
  }
  return read_quantization({file, {{"quantization_config", note.values}}});
}

void note_nf4_under(const std::filesystem::path& adapter) {
  write_json(adapter / kQuantizationConfig,
             nlohmann::json{{"load_in_4bit", true}, {"bnb_4bit_quant_type", "nf4"}});
}

}  // namespace cohort::policy
