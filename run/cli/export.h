#pragma once

#include <filesystem>

#include "run/store/model_writer.h"

namespace cohort::run {

/// `cohort export`. `source` is a checkpoint, or a run's folder for its newest checkpoint.
void export_model(const std::filesystem::path& source, const std::filesystem::path& out,
                  const ExportOptions& options);

}  // namespace cohort::run
