#pragma once

#include <string>
#include <vector>

namespace cohort::policy {

/// Gives the Python tests what no command prints, in a safetensors file. Returns the exit status.
///
///   decoder tuned|reference OUT fp32|bf16 MODEL ID...   the distribution after each token
///   fp8 tuned|reference OUT IN                          a linear layer's output and gradients,
///                                                       from IN's input, weight and output_grad
///   shard IN FOLDER BYTES                               IN's tensors, as a model in such shards
int probe(const std::vector<std::string>& arguments);

}  // namespace cohort::policy
