#pragma once

#include <string>
#include <string_view>
#include <variant>

#include "comm/protocol/algorithm.h"
#include "comm/protocol/control.h"
#include "comm/protocol/text.h"
#include "comm/protocol/training.h"
#include "comm/protocol/turns.h"
#include "comm/protocol/weight_sync.h"

namespace cohort::comm {

/// Anything that the processes of a run say to each other.
using Message = std::variant<
    // control.h
    Hello, Failure, OpenLog, Save, Saved, Stop, StillWorking, Lost, RunEnded, MachineJoined,
    StartProcess, SignalReceived, StoreEntry,
    // text.h
    FindModel, ModelFound, Prepare, Prepared, FetchPrompts, PromptsFetched, FetchEvalPrompts,
    EvalPromptsFetched, EncodeImages, ImagesEncoded, FetchExample, ExampleFetched, Score, Scored,
    // algorithm.h
    ComputeAdvantages, AdvantagesComputed, ComputeLoss, LossComputed, GatherState, StateGathered,
    RestoreState, FetchDemonstrations, DemonstrationsFetched,
    // training.h
    InitSampler, Load, WriteMasters, MastersWritten, Loaded, Sample, Sampled, Capacity, Share,
    TrainAhead, ComputeOldLogprobs, Train, Trained, Update, Updated,
    // turns.h
    Play, Played, SampleTurn, TurnSampled, Forget, Serve, Serving,
    // weight_sync.h
    Publish, Published, GetReady, Ready, Sync, Synced, FetchBucket, Bucket>;

inline std::string_view name_of(const Message& message) {
  return std::visit([]<typename T>(const T&) { return T::kName; }, message);
}

/// A message with the name of the peer that sent it, or that it is for.
struct Envelope {
  std::string peer;
  Message message;
};

}  // namespace cohort::comm
