#pragma once

#include <filesystem>

#include "run/checkpoint.h"

namespace cohort::run {

/// Fills a new folder with the policy as the sampler used it: a Hugging Face model, or a PEFT
/// adapter.
void write_policy(const Checkpoint& checkpoint, const std::filesystem::path& folder);

/// `cohort export`. `source` is a checkpoint, or a run for its newest. With `merge` it writes a
/// whole model in fp32, from the masters.
void export_model(const std::filesystem::path& source, const std::filesystem::path& out,
                  bool merge);

}  // namespace cohort::run
