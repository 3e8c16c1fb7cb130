#pragma once

#include <filesystem>
#include <map>
#include <nlohmann/json.hpp>
#include <string>

#include "policy/model_config.h"
#include "policy/safetensors.h"
#include "policy/weights.h"

namespace cohort::policy {

/// A Hugging Face model folder, with one safetensors file or several.
class ModelFiles {
 public:
  /// Throws std::invalid_argument unless the files hold exactly the parameters of config.json.
  explicit ModelFiles(const std::filesystem::path& folder);

  [[nodiscard]] const ModelConfig& config() const { return config_; }

  /// Returns the buffer's parameters as one flat tensor.
  [[nodiscard]] at::Tensor read(const BufferLayout& layout, at::ScalarType dtype) const;

  /// Writes `parameters` into `folder` as a model with these settings, for transformers.
  void write(const std::filesystem::path& folder, const NamedTensors& parameters) const;

 private:
  ModelConfig config_;
  std::map<std::string, nlohmann::json> settings_;  // by file name
  std::map<std::string, StoredTensor> tensors_;
};

}  // namespace cohort::policy
