#pragma once

#include <filesystem>
#include <optional>

#include "comm/messages.h"
#include "policy/model_files.h"
#include "run/checkpoint.h"
#include "run/config.h"
#include "run/files.h"
#include "run/peers.h"

namespace cohort::run {

/// What a run trains, and on what.
struct Task {
  comm::ModelFound source;
  policy::ModelConfig model;
  std::string settings;  // the text of config.json, with a head tied only if it is
  comm::Prepared text;
  Inputs inputs;
  std::vector<std::string> warnings;
};

/// Has the text worker find the model and load the data and the rewards. The cheap checks come
/// first, so that a mistake is refused before the weights are fetched.
Task prepare(Peers& peers, const Config& config, const std::optional<Checkpoint>& checkpoint);

/// What a process at that site needs in order to sample.
comm::Enlist enlistment(Config config, const Task& task, const comm::Site& site);

/// Has each rank load its shard.
void load_ranks(Peers& peers, const Config& config, const Task& task,
                const std::optional<Checkpoint>& checkpoint);

/// All files of the trained model but its weights.
FileTexts collect_settings(Peers& peers, const Task& task);

}  // namespace cohort::run
