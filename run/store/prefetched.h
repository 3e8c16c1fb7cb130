#pragma once

#include <filesystem>
#include <span>
#include <vector>

#include "run/config/step.h"

/// The groups that a checkpoint holds because they are sampled, but not yet trained on.
namespace cohort::run {

constexpr const char* kPrefetchedFile = "ahead.jsonl";

/// Adds that file to a checkpoint's folder. The images of episodes keep their features, since only
/// playing the episodes again could make those.
void write_prefetched(const std::filesystem::path& folder, std::span<const PrefetchedGroup> groups);

std::vector<PrefetchedGroup> read_prefetched(const std::filesystem::path& folder);

}  // namespace cohort::run
