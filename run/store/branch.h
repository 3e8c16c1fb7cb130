#pragma once

#include <filesystem>

#include "run/store/checkpoint.h"

/// A branch is a run that `train --from` begins at a checkpoint of another run, its trunk. It gets
/// a checkpoint of its own for that step, and so resumes like any other run, without the trunk.
namespace cohort::run {

/// Opens the checkpoint that `config.from` names, as the first one of a run with `config`. Throws
/// BadInput if that changes a setting that a branch must keep.
Checkpoint open_trunk(const Config& config);

/// Makes the trunk's checkpoint fit the branch's inputs. With other data, it begins at their start.
/// Returns whether they are other data. Throws BadInput.
bool fit_to_inputs(Checkpoint& trunk, const Config& config, const Inputs& inputs);

/// Puts the trunk's shards into `folder`. They are hard links where the file system allows.
void share_shards(const Checkpoint& trunk, const std::filesystem::path& folder);

/// Throws BadInput unless the run in `folder` began with the same --from as `config`.
void refuse_other_trunk(const Config& config, const std::filesystem::path& folder);

}  // namespace cohort::run
