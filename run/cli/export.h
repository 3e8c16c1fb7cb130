#pragma once

#include <filesystem>

#include "run/store/model_writer.h"

namespace cohort::run {

/// `cohort export`. `source` is what find_checkpoint() takes. With a `repository` of the hub, this
/// process then becomes the one that pushes the model there.
void export_model(const std::filesystem::path& source, const std::filesystem::path& out,
                  const ExportOptions& options, const std::string& repository);

/// The folder with the model of a run or a checkpoint. That is a finished run's model/, or else a
/// model/ that is written into the checkpoint. Any other path is returned as it is.
std::string model_folder_of(const std::string& path);

/// Applies model_folder_of() to each model that the config names.
Config with_model_folders(Config config);

}  // namespace cohort::run
