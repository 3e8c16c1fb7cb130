#pragma once

#include <cmath>
#include <optional>
#include <string>
#include <vector>

#include "policy/mixers/mixer.h"
#include "policy/model/rope.h"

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
  bool is_gated = false;         // a gate follows each head's query; its sigmoid scales the output
  bool values_are_keys = false;  // there is no projection for the values: they begin as the keys do
  bool norms_values = false;     // each head, with no weight
  std::optional<size_t> kv_layer;  // an earlier layer, whose keys and values this one attends to
  bool sees_whole_images = false;  // a placeholder attends to the later ones of its image too

  // transformers' names for its modules. A list of one name is a fused projection.
  std::vector<std::string> qkv = {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"};
  std::string query_norm = "self_attn.q_norm";
  std::string key_norm = "self_attn.k_norm";
  std::string sinks;  // empty without any
  std::string output = "self_attn.o_proj";
};

/// Causal attention. Its cache is the keys and the values.
struct Attention final : Mixer, AttentionConfig {
  explicit Attention(AttentionConfig config) : AttentionConfig(std::move(config)) {}

  void declare(UnitBuilder& unit) const override;
  [[nodiscard]] MixerNeeds needs() const override;
  [[nodiscard]] LayerCache make_cache(const Ops& ops, int64_t slots) const override;
  [[nodiscard]] at::Tensor forward(const Block& block, const at::Tensor& normed,
                                   Stream& stream) const override;
};

}  // namespace cohort::policy
