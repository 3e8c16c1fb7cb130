#include "policy/images.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/from_blob.h>

#include "policy/upload.h"

namespace cohort::policy {
namespace {

/// Some of an image's placeholders, as rows of the batch.
struct Stretch {
  const comm::Image* image;
  Span rows;
  int32_t skipped;  // its placeholders before these
};

std::vector<Stretch> stretches_of(std::span<const Segment> segments,
                                  std::span<const Sequence> sequences) {
  std::vector<Stretch> all;
  for (size_t i = 0; i < sequences.size(); ++i) {
    const Span rows = segments[i].tokens;
    const int32_t start = segments[i].first_position();
    for (const comm::Image& image : sequences[i].images) {
      const int32_t first = std::max(start, image.first);
      const int32_t end = std::min(start + rows.length, image.end());
      if (first < end)
        all.push_back({&image, {rows.begin + first - start, end - first}, first - image.first});
    }
  }
  return all;
}

int32_t position_among(std::span<const comm::Image> images, int32_t index) {
  int32_t position = index;
  for (const comm::Image& image : images) {
    if (image.columns == 0 || index < image.first) continue;
    const int32_t side = std::max(image.columns, image.length / image.columns);
    position -= index < image.end() ? index - image.first : image.length - side;
  }
  return position;
}

at::Tensor features_of(const comm::Image& image, const ModelConfig& model) {
  const int64_t depth_bytes = int64_t{image.length} * model.hidden_size * 4;
  const comm::Features bytes =
      model.tower < image.features.size() ? image.features[model.tower] : nullptr;
  if (!bytes || bytes->empty() || std::ssize(*bytes) % depth_bytes != 0)
    throw std::runtime_error("An image's features do not fit the model.");
  return at::from_blob(bytes->data(),
                       {image.length, std::ssize(*bytes) / depth_bytes, model.hidden_size},
                       at::kFloat);
}

}  // namespace

Positions positions_of(std::span<const Segment> segments, std::span<const Sequence> sequences) {
  Positions positions{std::vector<int32_t>(segments.back().tokens.end())};
  for (size_t i = 0; i < segments.size(); ++i) {
    const Segment& segment = segments[i];
    if (segment.is_padding()) continue;
    const auto images = i < sequences.size() ? sequences[i].images : Sequence().images;
    for (int32_t token = 0; token < segment.tokens.length; ++token) {
      positions.values[segment.tokens.begin + token] =
          position_among(images, segment.first_position() + token);
    }
  }
  for (const auto& [image, rows, skipped] : stretches_of(segments, sequences)) {
    if (image->columns == 0) continue;
    positions.offsets.resize(3 * positions.values.size());
    for (int32_t token = 0; token < rows.length; ++token) {
      const size_t at = 3 * static_cast<size_t>(rows.begin + token);
      positions.offsets[at + 1] = (skipped + token) / image->columns;
      positions.offsets[at + 2] = (skipped + token) % image->columns;
    }
  }
  return positions;
}

std::vector<int32_t> placeholders_ahead(std::span<const Segment> segments,
                                        std::span<const Sequence> sequences) {
  std::vector<int32_t> ahead;
  for (const auto& [image, rows, skipped] : stretches_of(segments, sequences)) {
    TORCH_CHECK(skipped + rows.length == image->length, "A pass must not end inside an image.");
    ahead.resize(segments.back().tokens.end());
    for (int32_t row = rows.begin; row < rows.end(); ++row) ahead[row] = rows.end() - 1 - row;
  }
  return ahead;
}

ImageRows image_rows_of(std::span<const Segment> segments, std::span<const Sequence> sequences,
                        const ModelConfig& model, at::Device device) {
  std::vector<int32_t> indices;
  std::vector<at::Tensor> features;
  for (const auto& [image, rows, skipped] : stretches_of(segments, sequences)) {
    for (int32_t row = rows.begin; row < rows.end(); ++row) indices.push_back(row);
    features.push_back(features_of(*image, model).narrow(0, skipped, rows.length));
  }
  if (indices.empty()) return {};
  return {index_tensor(indices, device), upload(at::cat(features), device)};
}

}  // namespace cohort::policy
