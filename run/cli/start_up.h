#pragma once

#include <filesystem>
#include <functional>
#include <optional>

#include "base/files.h"
#include "comm/protocol/message.h"
#include "policy/model/model_files.h"
#include "run/cli/estimate.h"
#include "run/cluster/peers.h"
#include "run/config/plan.h"
#include "run/store/checkpoint.h"

namespace cohort::run {

/// The model, the data and the rewards of a run, as found at start-up.
struct Task {
  comm::ModelFound source;
  policy::ModelConfig model;
  /// The text of config.json, in which tie_word_embeddings is true only if the head really is tied.
  std::string config_json;
  policy::GenerationConfig generation;  // the model's own, without a teacher's
  comm::Prepare request;
  comm::Prepared prepared;  // the text worker's summary of the tokenizer, data and rewards
  std::string fingerprint;  // of the base's weights
  std::string teacher_fingerprint;
  std::optional<policy::ModelConfig> teacher_model;
  std::vector<std::string> warnings;
  std::optional<comm::ModelFound> teacher;
};

Workload workload_of(const Task& task);

/// The digests that a resume compares with those of its `checkpoint`. It reads all the weights.
Inputs inputs_of(const Task& task, const std::optional<Checkpoint>& checkpoint);

/// Sends a request to the text worker (the Python process that has the tokenizer, the data and the
/// rewards), and returns its answer.
using AskTextWorker = std::function<comm::Message(comm::Message)>;

/// Has the text worker find the model and load the data and the rewards. The cheap checks come
/// first, so that a mistake is refused before the weights are fetched. `on_weights` gets the task
/// as soon as those are on disk, and so perhaps without `prepared`.
Task prepare(const AskTextWorker& ask, const RunPlan& plan,
             const std::optional<Checkpoint>& checkpoint,
             const std::function<void(const Task&)>& on_weights);

/// The same, while the ranks load their shards. It refuses weights that cannot fit on their GPUs.
Task prepare(Peers& peers, const RunPlan& plan, const std::optional<Checkpoint>& checkpoint);

/// Brings a new text worker to where the lost one was. Throws if it reads anything else.
void replace_text_worker(Peers& peers, const Task& task);

/// The message that tells a process on that machine all that it needs in order to sample.
comm::InitSampler make_init_sampler(const RunPlan& plan, const Task& task,
                                    const comm::MachineInfo& machine_info);

/// Waits until each rank is ready for its work.
void start_ranks(Peers& peers, const RunPlan& plan, const Task& task);

/// All files of the trained model but its weights.
FileTexts collect_settings(Peers& peers, const Task& task);

}  // namespace cohort::run
