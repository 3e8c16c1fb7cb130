#pragma once

#include <filesystem>
#include <optional>

#include "policy/model/model_files.h"
#include "run/store/checkpoint.h"

namespace cohort::run {

/// The default is the policy as the sampler used it: a Hugging Face model, or a PEFT adapter.
struct ExportOptions {
  bool merge = false;    // a whole model, with any adapter merged in; fp32 unless `to_bf16`
  bool to_bf16 = false;  // every weight in bf16, with dither
};

/// Whether the checkpoint is of a LoRA run, and so leaves the base model's weights out.
bool has_adapter(const Checkpoint& checkpoint);

/// Whether writing it takes the model that the run began with: to merge an adapter into, or as
/// ModelConfig::is_written_beside_original() says.
bool needs_base(const Checkpoint& checkpoint, const ExportOptions& options);

policy::ModelConfig model_of(const Checkpoint& checkpoint);

/// Throws BadInput if the folder now holds other weights than the run began with.
policy::ModelFiles open_base(const Checkpoint& checkpoint, const std::filesystem::path& folder);

/// Writes the checkpoint's model or adapter into a new folder. `base` is given exactly if
/// needs_base().
void write_policy(const Checkpoint& checkpoint, const std::filesystem::path& folder,
                  const ExportOptions& options, const std::optional<policy::ModelFiles>& base);

/// Tells the user how to get bf16 weights, unless those options wrote them.
void warn_of_casting(const Checkpoint& checkpoint, const ExportOptions& options);

}  // namespace cohort::run
