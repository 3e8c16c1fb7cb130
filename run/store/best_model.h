#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "run/store/checkpoint.h"

/// `checkpoint.best`. Each step that beats the best so far is saved, and every checkpoint records
/// the best step up to its own. best/ is written from that step's checkpoint, so a resume repairs
/// it after a kill.
namespace cohort::run {

/// Whether `value` beats `best`. Lower is better for the metrics for which `compare` takes it so.
bool beats(const std::optional<Best>& best, const std::string& metric, double value);

/// Whether a run has the rewards and the evaluation of a checkpoint, so that their scores compare.
bool has_same_scores(const Checkpoint& earlier, const Config& config, const Inputs& inputs);

/// Throws BadInput if `checkpoint.best` is set, and the run has a best/ that is not cohort's.
void refuse_foreign_best(const Config& config, const std::filesystem::path& run);

}  // namespace cohort::run
