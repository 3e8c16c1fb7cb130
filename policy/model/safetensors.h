#pragma once

#include <ATen/core/Tensor.h>

#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <vector>

namespace cohort::policy {

/// A tensor to write. `make` is called only when its turn comes, so a file may exceed memory.
struct TensorSource {
  TensorSource(std::string name, const at::Tensor& tensor)
      : TensorSource(std::move(name), tensor.scalar_type(), tensor.sizes().vec(),
                     [tensor] { return tensor; }) {}
  TensorSource(std::string name, at::ScalarType dtype, std::vector<int64_t> shape,
               std::function<at::Tensor()> make)
      : name(std::move(name)), dtype(dtype), shape(std::move(shape)), make(std::move(make)) {}

  std::string name;
  at::ScalarType dtype;
  std::vector<int64_t> shape;
  std::function<at::Tensor()> make;  // its result is converted to `dtype`
};

/// Where one tensor lies in a safetensors file.
struct StoredTensor {
  std::filesystem::path file;
  int64_t offset = 0;  // in bytes
  at::ScalarType dtype = at::kFloat;
  std::vector<int64_t> shape;

  /// Fills the flat tensor `out` with the elements from `first` on, converted to its dtype.
  void read(int64_t first, const at::Tensor& out) const;

  /// Hashes all its bytes.
  [[nodiscard]] uint64_t hash(uint64_t seed) const;
};

/// Reads a file's header. Throws BadInput if the file is missing, truncated or malformed.
std::map<std::string, StoredTensor> list_safetensors(const std::filesystem::path& file);

/// Writes a file, and returns its checksum once it is on the disk.
std::string write_safetensors(const std::filesystem::path& file,
                              const std::vector<TensorSource>& tensors);

}  // namespace cohort::policy
