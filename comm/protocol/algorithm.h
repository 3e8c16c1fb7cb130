#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "comm/protocol/fields.h"
#include "comm/protocol/trajectory.h"

/// Requests to the text worker for the parts of the algorithm that users can write in Python, and
/// for the warm-up's rows. python/cohort/messages.py declares the same structs.
namespace cohort::comm {

/// Asks for the advantages of a batch, from the user's function.
struct ComputeAdvantages {
  int64_t step = 0;
  std::vector<std::vector<std::optional<double>>> rewards;  // [groups, members]
  std::vector<std::vector<std::vector<std::optional<double>>>>
      scores;                 // [groups, members, functions]
  std::vector<Group> groups;  // with only their rows, ids, log-probs and masks
  COHORT_MESSAGE(ComputeAdvantages, step, rewards, scores, groups)
};

struct AdvantagesComputed {
  int64_t step = 0;
  std::vector<std::vector<double>> advantages;  // [groups, members]
  /// [groups, completions]: each one's Completion::token_advantages.
  std::vector<std::vector<std::vector<double>>> token_advantages;
  COHORT_MESSAGE(AdvantagesComputed, step, advantages, token_advantages)
};

/// One completion of a micro-batch.
struct LossRow {
  int64_t group = 0;
  int64_t row = 0;                 // of the data
  std::vector<int32_t> positions;  // in the completion, of each token that the loss covers
  COHORT_FIELDS(group, row, positions)
};

/// A value for each token of a micro-batch's loss, by the name of a loss function's argument. The
/// `weights` are no argument: they multiply what it returns.
using TokenValues = std::map<std::string, std::vector<double>>;

/// A rank asks for a micro-batch's loss, and waits. The coordinator passes the request on.
struct ComputeLoss {
  std::vector<LossRow> completions;
  TokenValues values;
  int64_t step = 0;  // this and the next are the coordinator's to fill in
  std::string rank;
  COHORT_MESSAGE(ComputeLoss, completions, values, step, rank)
};

/// A part of a mean, which is the sum of all parts' sums over that of their counts.
struct MetricSum {
  std::string name;
  double sum = 0;
  double count = 0;
  COHORT_FIELDS(name, sum, count)
};

struct LossComputed {
  std::string rank;
  std::vector<double> losses;  // by token
  TokenValues gradients;       // of their sum, with respect to `logprobs` and any `entropies`
  /// The function gave one loss for each completion, which each of its tokens has.
  bool is_per_completion = false;
  std::vector<MetricSum> metrics;
  COHORT_MESSAGE(LossComputed, rank, losses, gradients, is_per_completion, metrics)
};

/// Tells the curriculum how a step's groups were rewarded, and asks for the state of users' objects
/// that a checkpoint of that step needs. Without groups it only asks.
struct GatherState {
  int64_t step = 0;
  int64_t cursor = 0;  // after the step
  std::vector<int64_t> groups;
  std::vector<std::vector<std::optional<double>>> rewards;  // [groups, members]
  COHORT_MESSAGE(GatherState, step, cursor, groups, rewards)
};

struct StateGathered {
  std::string state;  // JSON
  COHORT_MESSAGE(StateGathered, state)
};

/// Gives users' objects a checkpoint's state. Without one, the rewards and the environments go back
/// to the last that was gathered, so that an evaluation leaves no trace. It has no answer.
struct RestoreState {
  std::optional<std::string> state;
  COHORT_MESSAGE(RestoreState, state)
};

/// Asks for the rows of one step of the warm-up.
struct FetchDemonstrations {
  int64_t cursor = 0;  // as FetchPrompts' is, but in warmup.data
  int64_t count = 0;
  COHORT_MESSAGE(FetchDemonstrations, cursor, count)
};

/// One sequence of the warm-up. A row makes several if its chat template rewrites earlier turns.
struct Demonstration {
  int64_t row = 0;
  TokenIds prompt_ids;
  TokenIds completion_ids;
  std::vector<bool> mask;  // of those: true for the assistant's
  std::string prompt;
  std::string completion;
  Images images;
  COHORT_FIELDS(row, prompt_ids, completion_ids, mask, prompt, completion, images)
};

struct DemonstrationsFetched {
  std::vector<Demonstration> demonstrations;
  int64_t cursor = 0;
  COHORT_MESSAGE(DemonstrationsFetched, demonstrations, cursor)
};

}  // namespace cohort::comm
