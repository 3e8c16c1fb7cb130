#pragma once

#include <ATen/core/Tensor.h>

#include <filesystem>
#include <map>
#include <string>
#include <vector>

namespace cohort::policy {

using NamedTensors = std::vector<std::pair<std::string, at::Tensor>>;

/// Where one tensor lies in a safetensors file.
struct StoredTensor {
  std::filesystem::path file;
  int64_t offset = 0;  // in bytes
  at::ScalarType dtype = at::kFloat;
  std::vector<int64_t> shape;

  /// Fills the flat tensor `out` with the elements from `first` on, converted to its dtype.
  void read(int64_t first, const at::Tensor& out) const;
};

/// Reads a file's header. Throws std::invalid_argument if the file is missing, cut or malformed.
std::map<std::string, StoredTensor> list_safetensors(const std::filesystem::path& file);

void write_safetensors(const std::filesystem::path& file, const NamedTensors& tensors);

}  // namespace cohort::policy
