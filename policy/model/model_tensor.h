#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "policy/model/safetensors.h"
#include "policy/quantization.h"

namespace cohort::policy {

/// One tensor of a model, whichever way its files hold it.
struct ModelTensor {
  StoredTensor stored;  // its values, or the bytes of its codes
  std::vector<int64_t> shape = stored.shape;
  bool is_transposed = false;  // the files have its last two dimensions in the other order

  /// Without `scales`, the stored values are quantised as they are read.
  std::optional<Quantization> quantization;
  /// MXFP4 has exponents. NF4 has scales, or with double quantisation their codes, the scales of
  /// those, and their levels.
  std::vector<StoredTensor> scales;
  int64_t blocks_per_scale = 1;
  int64_t codes_per_scale = 1;  // this and the next are of double quantisation
  double scale_offset = 0;

  /// The narrowest that holds its values exactly.
  [[nodiscard]] at::ScalarType dtype() const { return quantization ? at::kFloat : stored.dtype; }

  /// Fills the flat tensor `out` with the values from `first` on. If it is bytes, they are those of
  /// whole QuantBlocks, and `first` counts bytes too.
  void read(int64_t first, const at::Tensor& out) const;

  /// Hashes all the bytes that the files have of it.
  [[nodiscard]] uint64_t hash(uint64_t seed) const;
};

/// Joins the tensors in which bitsandbytes' NF4 and MXFP4 store one. Throws BadInput if they do not
/// fit each other.
std::map<std::string, ModelTensor> model_tensors_of(std::map<std::string, StoredTensor> stored);

}  // namespace cohort::policy
