#pragma once

#include <cstdint>
#include <span>

#include "comm/protocol/image.h"

namespace cohort::policy {

/// The sequence that a segment is part of.
struct Sequence {
  std::span<const int32_t> prompt;
  std::span<const int32_t> completion;
  std::span<const comm::Image> images;
};

}  // namespace cohort::policy
