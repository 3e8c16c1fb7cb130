#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "policy/activation.h"
#include "policy/mixers/attention.h"
#include "policy/model/lora.h"
#include "policy/quantization.h"

/// A model as data. A family, in policy/model/families/, turns its config.json into these
/// descriptions, and nothing else knows which family a model has.
namespace cohort::policy {

/// gpt-oss's activation: gate · sigmoid(alpha · gate) · (up + 1). The gate is first clamped from
/// above, and up from both sides. Their columns alternate.
struct ClampedGlu {
  double alpha;
  double limit;
};

/// The experts of a layer: MLPs, of which a router chooses a few for each token.
struct ExpertsConfig {
  int64_t count = 0;
  int64_t active = 0;
  int64_t size = 0;                   // as MlpConfig's
  bool renormalizes = true;           // the softmax spans the chosen experts, not all
  bool bias = false;                  // in the router too
  bool are_transposed = false;        // transformers has their matrices as [inputs, outputs]
  std::optional<ClampedGlu> clamped;  // in place of the MLP's activation
};

struct MlpConfig {
  int64_t size = 0;  // of the gate, and of what it multiplies; 0 if there are only experts
  Activation activation = Activation::kSilu;
  bool bias = false;
};

/// transformers' names for a block's modules, but for its mixer's. The defaults are Llama's. A
/// block has only the norms that have a name, and a list of one name is a fused projection.
struct BlockModules {
  std::string mixer_norm = "input_layernorm";
  std::string mixer_output_norm;
  std::string mlp_norm = "post_attention_layernorm";
  std::vector<std::string> gate_up = {"mlp.gate_proj", "mlp.up_proj"};
  std::string down = "mlp.down_proj";
  std::string mlp_output_norm;
  std::string output_scale;  // a number that multiplies the block's output, and does not train

  // With experts.
  std::string router = "mlp.gate";
  std::string experts_gate_up = "mlp.experts.gate_up_proj";
  std::string experts_down = "mlp.experts.down_proj";
  std::string shared_expert_gate = "mlp.shared_expert_gate";

  // With an embedding for each layer.
  std::string layer_input_gate = "per_layer_input_gate";
  std::string layer_input_output = "per_layer_projection";
  std::string layer_input_norm = "post_per_layer_input_norm";
};

/// One transformer block. Its two branches, the mixer and the MLP, each add to the residual stream.
/// Beside experts, `mlp` is a shared one behind a gate.
struct LayerConfig {
  AnyMixer mixer;
  MlpConfig mlp;
  double branch_scale = 1;
  BlockModules modules;
  std::optional<ExpertsConfig> experts;

  /// For a family to change. It throws if the layer has been given another mixer.
  [[nodiscard]] AttentionConfig& attention() { return std::any_cast<Attention&>(mixer.value); }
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
  double logit_cap = 0;          // logits become cap · tanh(logit / cap); 0 is none
  int64_t layer_input_size = 0;  // of each layer's own embedding of a token; 0 is none
  int64_t layer_input_rows = 0;  // of the table of those
  bool tied_head = false;        // the LM head is the embedding matrix
  bool has_dropout = false;      // which the decoder omits
  std::string wrapped_as;        // its module in a checkpoint with a vision tower, or else empty
  std::optional<int32_t> placeholder;  // the id of an image's tokens, if cohort gives it images
  size_t tower = 0;                    // which of an image's features it reads: 1 for a teacher
  int64_t max_positions = 0;
  std::vector<int32_t> eos_ids;       // from config.json and generation_config.json
  std::optional<int64_t> padding_id;  // as in transformers, looking it up gives no gradient
  LoraConfig lora;                    // from an adapter or from the run, not from config.json
  std::vector<std::string> frozen;    // from the run: patterns of the parameters that do not train

  std::optional<Quantization> quantization;  // from config.json, or from the run
  std::set<std::string>
      unquantized;  // matrices that a quantised model's files have left as they were
  /// How the names of tensors begin that the files may hold, but that the decoder does not use.
  std::vector<std::string> unused_tensors;

  [[nodiscard]] bool is_wrapped() const { return !wrapped_as.empty(); }

  /// The name that a block's module or tensor has once transformers has loaded the model. PEFT goes
  /// by that one.
  [[nodiscard]] std::string loaded_name(std::string_view name) const;

  /// Whether any layer's AttentionConfig::sees_whole_images.
  [[nodiscard]] bool sees_whole_images() const;

  /// Whether writing the trained model takes the original's files: for tensors that do not train,
  /// or for the layout of its experts.
  [[nodiscard]] bool is_written_beside_original() const;

  /// The experts that one token takes, in all layers together.
  [[nodiscard]] int64_t experts_per_token() const;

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

/// What a folder's generation_config.json, if it has one, says of tokens.
struct GenerationConfig {
  std::vector<int32_t> eos_ids;
  std::vector<int32_t> suppressed_ids;  // which are never sampled
};
GenerationConfig read_generation_config(const std::filesystem::path& folder);

/// Parses the text of a config.json, with the checks of read_model_config().
ModelConfig parse_model_config(std::string_view text);

}  // namespace cohort::policy
