#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "comm/protocol/algorithm.h"
#include "comm/protocol/control.h"
#include "comm/protocol/fields.h"
#include "comm/protocol/text.h"
#include "comm/protocol/trajectory.h"

/// Requests to sample and to train, which go to the learner's ranks and to rollout workers.
namespace cohort::comm {

/// The fields of policy::ModelConfig that only the weights' files tell, which a worker lacks.
struct ModelDetails {
  std::vector<std::string> lora_excluded;
  std::map<std::string, int64_t> lora_ranks;
  std::map<std::string, double> lora_alphas;
  std::set<std::string> unquantized;
  COHORT_FIELDS(lora_excluded, lora_ranks, lora_alphas, unquantized)
};

/// All that a rollout worker needs besides the weights, so that it reads no file.
struct InitSampler {
  std::string config;       // the text of the run's config.yaml
  std::string config_json;  // the text of the model's config.json
  int64_t vocab_size = 0;
  TokenIds eos_ids;
  MachineInfo machine_info;
  ModelDetails details;
  std::vector<std::string> token_bytes;  // Prepared::token_bytes
  TokenIds suppressed_ids;
  std::vector<std::string> loss_arguments;  // Prepared::loss_arguments, for a rank
  bool trains_ahead = false;                // the rank will get TrainAhead
  COHORT_MESSAGE(InitSampler, config, config_json, vocab_size, eos_ids, machine_info, details,
                 token_bytes, suppressed_ids, loss_arguments, trains_ahead)
};

/// Tells a rank to load its shard of the model, which it can do before there is a tokenizer. An
/// InitSampler follows, and the rank answers that with Loaded.
struct Load {
  std::string config;  // as in InitSampler, but for what the data decides
  bool tied_head = false;
  MachineInfo machine_info;
  ModelFound model;
  std::string fingerprint;                // of the weights, as the first machine sees them
  std::optional<std::string> checkpoint;  // the folder to resume from
  bool trains = true;                     // or else the rank will only sample, and needs no masters
  std::optional<ModelFound> teacher;
  std::string teacher_fingerprint;
  int64_t step = 0;  // of the checkpoint
  COHORT_MESSAGE(Load, config, tied_head, machine_info, model, fingerprint, checkpoint, trains,
                 teacher, teacher_fingerprint, step)
};

/// Asks a rank to write its shard of the master weights, of which a model is to be made.
struct WriteMasters {
  std::string folder;
  COHORT_MESSAGE(WriteMasters, folder)
};

struct MastersWritten {
  std::optional<std::string> error;
  COHORT_MESSAGE(MastersWritten, error)
};

struct Loaded {
  COHORT_MESSAGE(Loaded)
};

/// Asks a sampler for a group of completions for each prompt. Each group is answered by itself.
struct Sample {
  int64_t version = 0;  // of the weights that the sampler must hold
  std::vector<Prompt> prompts;
  COHORT_MESSAGE(Sample, version, prompts)
};

struct Sampled {
  Group group;
  COHORT_MESSAGE(Sampled, group)
};

/// Says how much work a sampler has room for. It comes before the first Sample, and then now and
/// again during the work, and before each Sampled.
struct Capacity {
  int64_t sequences = 0;  // the completions of all groups that it may be given, and not yet return
  COHORT_MESSAGE(Capacity, sequences)
};

/// Gives a rank its share of one minibatch, which it keeps for the step. It has no answer.
struct Share {
  std::vector<Group> groups;
  int64_t passes = 0;       // the most micro-batches of any rank; each rank makes that many passes
  double token_weight = 0;  // the weight of one token in the minibatch's loss
  int64_t minibatch = 0;
  int64_t loss_tokens = 0;       // of the whole minibatch
  int64_t first_token = 0;       // those of them that the ranks before this one have
  double completion_weight = 0;  // in place of `token_weight`, for a mean over completions
  bool is_supervised = false;    // it is of the warm-up
  COHORT_MESSAGE(Share, groups, passes, token_weight, minibatch, loss_tokens, first_token,
                 completion_weight, is_supervised)
};

/// Gives the only rank the next groups of its coming Share, which are scored already, so that it
/// can begin on their gradient. It has no answer, and changes no result.
struct TrainAhead {
  std::vector<Group> groups;
  COHORT_MESSAGE(TrainAhead, groups)
};

/// Tells a rank to keep a minibatch's log-probs before the step's first update changes the weights.
/// It has no answer.
struct ComputeOldLogprobs {
  int64_t minibatch = 0;
  COHORT_MESSAGE(ComputeOldLogprobs, minibatch)
};

/// Asks for the gradient of a minibatch. It changes no weight.
struct Train {
  int64_t minibatch = 0;
  double loss_scale = 1;
  bool is_first = true;  // no update of this step came before, so these log-probs are the old ones
  COHORT_MESSAGE(Train, minibatch, loss_scale, is_first)
};

/// Sums over the tokens of one rank's share.
struct Trained {
  double tokens = 0;
  double loss = 0;                        // its part of the minibatch's
  std::map<std::string, double> metrics;  // those of the objective's terms
  double gap = 0;                         // |the learner's old log-prob − the sampler's|
  double gap_max = 0;
  double grad_squares = 0;  // over the rank's shard of the whole gradient, without the loss scale
  std::vector<std::vector<int64_t>> expert_loads;  // [layers with experts, experts]: their tokens
  double gap_tokens = 0;  // those whose old log-prob the learner computed, and did not look up
  std::vector<MetricSum> means;  // a Python loss's metrics, and the balancing loss
  COHORT_MESSAGE(Trained, tokens, loss, metrics, gap, gap_max, grad_squares, expert_loads,
                 gap_tokens, means)
};

/// Tells a rank to apply the last gradient. All ranks get it or none does, so a Save always finds
/// them at the same update.
struct Update {
  int64_t number = 0;  // from 1, and from 1 again after a warm-up
  double learning_rate = 0;
  double grad_norm = 0;
  COHORT_MESSAGE(Update, number, learning_rate, grad_norm)
};

/// Sums over the weights of one rank's shard.
struct Updated {
  double attempted = 0;  // the weights whose update was not 0
  double lost = 0;       // those among them whose master was rounded back to where it was
  double moved = 0;      // Σ (the master's change)²
  double visible = 0;    // Σ the value's change · the master's change
  COHORT_MESSAGE(Updated, attempted, lost, moved, visible)
};

}  // namespace cohort::comm
