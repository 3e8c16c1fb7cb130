#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>

#include "policy/model/expert_layouts.h"
#include "policy/model/layout.h"
#include "policy/model/model_config.h"
#include "policy/model/model_tensor.h"

namespace cohort::policy {

/// The initial weights: a Hugging Face model folder, with one safetensors file or several, and
/// perhaps LoRA's factors.
class ModelFiles {
 public:
  struct Lora {
    std::optional<std::filesystem::path> adapter;  // a PEFT adapter's folder
    LoraConfig config;                             // of new factors, where there is no adapter
    uint64_t seed;
  };

  /// Throws BadInput unless the files hold exactly the parameters that their config implies.
  ///
  /// An LM head that differs from the embedding stays untied whatever config.json says, as it does
  /// in transformers. A caller that knows the result of that comparison passes it as `tied_head`.
  /// `frozen` is ModelConfig's. With `quantization`, or under an adapter that was trained with it,
  /// the matrices are quantised as they are read.
  explicit ModelFiles(const std::filesystem::path& folder, const Lora& lora = {},
                      std::optional<bool> tied_head = {}, std::vector<std::string> frozen = {},
                      std::optional<Quantization> quantization = {});

  [[nodiscard]] const ModelConfig& config() const { return config_; }

  /// Fills the flat tensor `out` with a parameter's elements from `first` on, and reads no others.
  /// They are its blocks' bytes if `out` is bytes, and otherwise its values.
  void read(const Parameter& parameter, int64_t first, const at::Tensor& out) const;

  /// Whether any of its values are on the levels of a four-bit format.
  [[nodiscard]] bool has_quantized_values(const Parameter& parameter) const;

  /// The narrowest dtype that holds the buffer's values exactly.
  [[nodiscard]] at::ScalarType stored_dtype(const BufferLayout& layout) const;

  /// A hash of each tensor's name and first values, which quickly tells two models apart.
  [[nodiscard]] std::string fingerprint() const;

  /// A hash of each tensor's name and all its bytes, whichever file holds it.
  [[nodiscard]] std::string digest() const;

  /// The tensors in which the files hold a parameter. They differ from it only for experts, and in
  /// a wrapped checkpoint.
  [[nodiscard]] std::vector<StoredPart> stored_parts(const Parameter& parameter) const;

  /// The tensors that do not train, such as a vision tower's and frozen ones, as they are stored.
  /// Quantised ones are widened to bf16.
  [[nodiscard]] std::vector<TensorSource> other_tensors() const;

 private:
  void unwrap();
  void set_unused_tensors_aside();
  void note_transposed();
  void settle_quantization(std::optional<Quantization> asked);
  [[nodiscard]] std::string stored_name(const std::string& name) const;

  ModelConfig config_;
  uint64_t seed_;
  std::map<std::string, ModelTensor> tensors_;  // by cohort's names
  std::map<std::string, std::string> stored_names_;
  std::map<std::string, ModelTensor> others_;
};

/// A stack of matrices with their rows as columns.
TensorSource transposed(TensorSource stack);

/// Writes a model's weights for transformers: as model.safetensors, or in shards with an index if
/// they exceed `max_file_bytes`. The default is what the hub recommends at most.
void write_weights(const std::filesystem::path& folder, const std::vector<TensorSource>& tensors,
                   int64_t max_file_bytes = 20'000'000'000);

}  // namespace cohort::policy
