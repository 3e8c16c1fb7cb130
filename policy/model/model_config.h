#pragma once

#include <cmath>
#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "policy/activation.h"
#include "policy/model/lora.h"
#include "policy/model/rope.h"

/// A model as data. A family, in policy/model/families/, turns its config.json into these
/// descriptions, and nothing else knows which family a model has.
namespace cohort::policy {

/// What the norms of the queries and of the keys span.
enum class QkNorm : uint8_t { kNone, kEachHead, kAllHeads };

struct AttentionConfig {
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_dim = 0;
  double score_divisor = std::sqrt(head_dim);
  int32_t window = 0;  // the positions that a token sees, its own included; 0 means all
  RopeConfig rope;
  QkNorm qk_norm = QkNorm::kNone;
  bool qkv_bias = false;
  bool output_bias = false;
};

struct MlpConfig {
  int64_t size = 0;  // of the gate, and of what it multiplies
  Activation activation = Activation::kSilu;
  bool bias = false;
};

/// transformers' names for a block's modules. The defaults are Llama's. A block has only the norms
/// that have a name, and a list of one name is a fused projection.
struct BlockModules {
  std::string attention_norm = "input_layernorm";
  std::vector<std::string> qkv = {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"};
  std::string query_norm = "self_attn.q_norm";  // this and the next count only with a QkNorm
  std::string key_norm = "self_attn.k_norm";
  std::string output = "self_attn.o_proj";
  std::string attention_output_norm;
  std::string mlp_norm = "post_attention_layernorm";
  std::vector<std::string> gate_up = {"mlp.gate_proj", "mlp.up_proj"};
  std::string down = "mlp.down_proj";
  std::string mlp_output_norm;
};

/// One transformer block. Its two branches, attention and the MLP, each add to the residual stream.
struct LayerConfig {
  AttentionConfig attention;
  MlpConfig mlp;
  double branch_scale = 1;
  BlockModules modules;
};

struct ModelConfig {
  int64_t vocab_size = 0;  // rows of the embedding and the head
  int64_t hidden_size = 0;
  std::vector<LayerConfig> layers;
  double rms_norm_eps = 1e-6;
  bool norms_add_one = false;  // a norm multiplies by 1 + its weight
  double embedding_scale = 1;
  bool rounds_embedding_scale = false;  // to the compute dtype
  double logit_divisor = 1;
  bool tied_head = false;    // the LM head is the embedding matrix
  bool has_dropout = false;  // which the decoder omits
  bool is_wrapped = false;   // it is the text model of a checkpoint that also reads images
  int64_t max_positions = 0;
  std::vector<int32_t> eos_ids;  // from config.json and generation_config.json
  LoraConfig lora;               // from an adapter or from the run, not from config.json

  /// The widest window of any layer, or 0 if none has one.
  [[nodiscard]] int32_t window() const;

  /// The longest sequence for which LongRoPE takes its short table, or 0 without LongRoPE.
  [[nodiscard]] int64_t short_context() const;

  /// Gives LongRoPE its long table at every length, in place of the short one.
  void use_long_rope();
};

/// Reads config.json and generation_config.json in a model's folder. Throws BadInput for a family
/// or a setting that the decoder does not support.
ModelConfig read_model_config(const std::filesystem::path& folder);

/// Parses the text of a config.json, with the checks of read_model_config().
ModelConfig parse_model_config(std::string_view text);

}  // namespace cohort::policy
