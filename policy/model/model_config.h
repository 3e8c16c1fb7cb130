#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string_view>
#include <vector>

#include "policy/model/lora.h"
#include "policy/model/rope.h"

namespace cohort::policy {

/// What the decoder needs from a model's config.json, in one form for all model families.
struct ModelConfig {
  int64_t vocab_size = 0;  // rows of the embedding and the head
  int64_t hidden_size = 0;
  int64_t intermediate_size = 0;
  int64_t layers = 0;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_dim = 0;
  double rms_norm_eps = 1e-6;
  bool tied_head = false;  // the LM head is the embedding matrix
  bool qkv_bias = false;
  bool output_bias = false;
  bool mlp_bias = false;
  bool qk_norm = false;
  bool has_dropout = false;  // the model asks for attention dropout, which the decoder omits
  RopeConfig rope;
  int64_t max_positions = 0;
  std::optional<int64_t> sliding_window;  // only when it is below max_positions
  std::vector<int32_t> eos_ids;           // from config.json and generation_config.json
  LoraConfig lora;                        // from an adapter or from the run, not from config.json

  /// The longest sequence that the decoder computes exactly, as it never slides a window.
  [[nodiscard]] int64_t context_length() const { return sliding_window.value_or(max_positions); }
};

/// Reads config.json and generation_config.json in a model's folder. Throws BadInput for an
/// architecture or a setting that the decoder does not support.
ModelConfig read_model_config(const std::filesystem::path& folder);

/// Parses the text of a config.json, with the checks of read_model_config().
ModelConfig parse_model_config(std::string_view text);

}  // namespace cohort::policy
