#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "comm/protocol/fields.h"

namespace cohort::comm {

/// What a vision tower has made of an image: the bytes of [placeholders, depths, hidden] in fp32.
/// Depth 0 takes the place of the embedding, and each further one is added after a block.
using Features = std::shared_ptr<std::vector<uint8_t>>;

/// Consecutive placeholders in a sequence's ids, and what they stand for. A picture that the
/// model's processor cuts into tiles makes several.
struct Image {
  std::string digest;  // of the picture
  int32_t first = 0;   // counted from the start of the prompt
  int32_t length = 0;
  int32_t columns = 0;             // of the grid that its positions form, or 0 if they run on
  std::vector<Features> features;  // the policy's, and any teacher's; none until it is encoded
  COHORT_FIELDS(digest, first, length, columns, features)

  [[nodiscard]] int32_t end() const { return first + length; }
  [[nodiscard]] auto identity() const { return std::tie(first, digest); }
  bool operator==(const Image& other) const { return identity() == other.identity(); }
  auto operator<=>(const Image& other) const { return identity() <=> other.identity(); }
};

using Images = std::vector<Image>;  // in the order of their places

/// Those among a sequence's first `count` ids.
inline Images images_before(Images images, size_t count) {
  std::erase_if(images,
                [&](const Image& image) { return std::cmp_greater_equal(image.first, count); });
  return images;
}

}  // namespace cohort::comm
