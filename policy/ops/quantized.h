#pragma once

#include <ATen/core/Tensor.h>

#include "policy/quantization.h"

/// Between weights and QuantBlocks. A tensor of blocks is their bytes.
namespace cohort::policy {

/// Gives each weight the nearest level, with its block's largest magnitude as the scale. `weights`
/// is fp32, contiguous and on the host, and has whole blocks.
at::Tensor quantize_to_nf4(const at::Tensor& weights);

/// Returns the blocks' weights, flat and in fp32. It is plain ATen, on any device.
at::Tensor weights_of(const at::Tensor& blocks, Quantization format);

}  // namespace cohort::policy
