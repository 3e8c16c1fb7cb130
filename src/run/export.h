#pragma once

#include <filesystem>

#include "run/checkpoint.h"

namespace cohort::run {

/// The default is the policy as the sampler used it: a Hugging Face model, or a PEFT adapter.
struct ExportOptions {
  bool merge = false;    // a whole model in fp32, from the masters
  bool to_bf16 = false;  // every weight in bf16, with dither
};

/// Fills a new folder.
void write_policy(const Checkpoint& checkpoint, const std::filesystem::path& folder,
                  const ExportOptions& options = {});

/// Tells the user how to get bf16 weights, unless those options wrote them.
void warn_of_casting(const Checkpoint& checkpoint, const ExportOptions& options);

/// `cohort export`. `source` is a checkpoint, or a run for its newest.
void export_model(const std::filesystem::path& source, const std::filesystem::path& out,
                  const ExportOptions& options);

}  // namespace cohort::run
