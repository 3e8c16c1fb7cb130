#pragma once

#include <ATen/core/Tensor.h>
#include <span>
#include <vector>

#include "policy/model/model_config.h"
#include "policy/segment.h"
#include "policy/sequence.h"

/// What images change in a batch. The decoder sees no pixels, but a frozen tower's features.
namespace cohort::policy {

/// Where a batch's tokens are, for RoPE. An image may be a grid, all of whose tokens have the
/// position of its corner. What follows it then comes after the longer of its sides.
struct Positions {
  std::vector<int32_t> values;   // by row
  std::vector<int32_t> offsets;  // [rows, 3]: 0, and the line and the column in a grid; or empty
};

/// These three take a sequence for each of the first segments. The others have no images.
Positions positions_of(std::span<const Segment> segments, std::span<const Sequence> sequences);

/// For each row, the placeholders of its image that follow it. It is empty if no row has any.
std::vector<int32_t> placeholders_ahead(std::span<const Segment> segments,
                                        std::span<const Sequence> sequences);

/// The rows that are placeholders. Both are undefined if there are none.
struct ImageRows {
  at::Tensor rows;      // int64
  at::Tensor features;  // [rows, depths, hidden], as comm::Features describes
};

ImageRows image_rows_of(std::span<const Segment> segments, std::span<const Sequence> sequences,
                        const ModelConfig& model, at::Device device);

}  // namespace cohort::policy
