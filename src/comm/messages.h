#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <variant>
#include <vector>

/// Lists a record's fields. They travel as a map from these names.
#define COHORT_FIELDS(...)                                  \
  static constexpr std::string_view kFields = #__VA_ARGS__; \
  auto fields() { return std::tie(__VA_ARGS__); }           \
  [[nodiscard]] auto fields() const { return std::tie(__VA_ARGS__); }

#define COHORT_MESSAGE(Name, ...)                  \
  static constexpr std::string_view kName = #Name; \
  COHORT_FIELDS(__VA_ARGS__)

/// Everything that the coordinator and its peers say to each other. python/cohort/messages.py
/// declares the text worker's part under the same names.
namespace cohort::comm {

/// Raised with any change to this file.
constexpr int64_t kProtocol = 3;

using TokenIds = std::vector<int32_t>;
using Bytes = std::vector<uint8_t>;

/// Evaluation numbers its groups from here.
constexpr int64_t kFirstEvalGroup = -(int64_t{1} << 40);

struct Prompt {
  int64_t group = 0;  // its place in the run, from 0
  int64_t row = 0;    // in the data set
  TokenIds ids;
  COHORT_FIELDS(group, row, ids)

  [[nodiscard]] bool is_eval() const { return group < 0; }
};

struct Completion {
  TokenIds ids;
  std::vector<float> logprobs;    // the sampler's
  std::vector<int64_t> versions;  // of the weights behind each token
  std::vector<bool> mask;         // the tokens that the loss covers
  double entropy = 0;             // summed over the tokens
  bool stopped = false;           // by an EOS, not by the length limit
  COHORT_FIELDS(ids, logprobs, versions, mask, entropy, stopped)
};

struct Group {
  Prompt prompt;
  std::vector<Completion> completions;
  std::vector<double> advantages;  // empty until the batch is scored
  COHORT_FIELDS(prompt, completions, advantages)
};

/// Where a Server listens.
struct Address {
  int64_t machine = 0;
  std::string path;  // for its own machine
  std::string host;
  int64_t port = 0;
  COHORT_FIELDS(machine, path, host, port)
};

/// The machine that a process runs on, and how it reaches the others.
struct Site {
  int64_t machine = 0;             // -1 for a worker that joined
  std::string folder;              // for local sockets
  std::string host = "127.0.0.1";  // as the other machines reach it
  std::string listen_host;
  std::string first_host;          // the first machine, as this one reaches it
  std::optional<std::string> key;  // unset: all sockets are local
  Address store;
  double heartbeat_timeout_s = 15;
  int64_t busy = 1;   // processes that compute on the machine at once
  int64_t ranks = 0;  // this and the next: of the run, on the machine
  int64_t workers = 1;
  int64_t place = 0;  // of this process among those, where the ranks come first
  bool on_gpus = false;
  COHORT_FIELDS(machine, folder, host, listen_host, first_host, key, store, heartbeat_timeout_s,
                busy, ranks, workers, place, on_gpus)
};

// Any peer.

struct Hello {
  std::string name;  // empty for a worker that joins
  int64_t protocol = kProtocol;
  COHORT_MESSAGE(Hello, name, protocol)
};

struct Failure {
  bool bad_input = false;
  std::string text;
  bool cannot_save = false;                // a rank's: its save or its update broke off
  std::optional<int64_t> unsound_version;  // of weights whose logits are not finite
  COHORT_MESSAGE(Failure, bad_input, text, cannot_save, unsound_version)
};

struct OpenLog {
  std::string file;
  COHORT_MESSAGE(OpenLog, file)
};

/// A rank writes its shard of the learner's state, and the text worker the tokenizer. A rank
/// answers in the midst of other work too.
struct Save {
  std::string folder;
  int64_t version = 0;
  TokenIds probe;  // unless empty, all ranks are idle, and first try the weights on these
  COHORT_MESSAGE(Save, folder, version, probe)
};

struct Saved {
  std::string checksum;  // of a rank's file
  bool passed_probe = false;
  COHORT_MESSAGE(Saved, checksum, passed_probe)
};

struct Stop {
  COHORT_MESSAGE(Stop)
};

/// Shows that long work is advancing.
struct Working {
  COHORT_MESSAGE(Working)
};

/// A process has ended or frozen, as its machine's supervisor saw, or its connection has ended.
struct Lost {
  std::string name;
  std::string how;  // the rest of a sentence; empty if only the connection is known
  COHORT_MESSAGE(Lost, name, how)
};

/// How the run ended, for those that are not its first supervisor's children.
struct Farewell {
  int64_t status = 0;
  std::string text;
  COHORT_MESSAGE(Farewell, status, text)
};

// Another machine's supervisor.

struct Arrived {
  std::string folder;  // these three as in Site
  std::string host;
  std::string first_host;
  COHORT_MESSAGE(Arrived, folder, host, first_host)
};

struct Start {
  std::string name;
  std::string replaced;  // a child to kill first, or empty
  COHORT_MESSAGE(Start, name, replaced)
};

struct Signalled {
  int64_t number = 0;
  COHORT_MESSAGE(Signalled, number)
};

// Weights.

struct BufferInfo {
  int64_t unit = 0;
  bool trains = true;
  std::string dtype;
  int64_t shard_bytes = 0;
  COHORT_FIELDS(unit, trains, dtype, shard_bytes)
};

struct ShardInfo {
  Address address;
  std::vector<uint64_t> checksums;  // by buffer
  COHORT_FIELDS(address, checksums)
};

/// One rank's part of a manifest.
struct Offer {
  std::vector<BufferInfo> buffers;
  ShardInfo shard;
  std::optional<int64_t> group;  // the broadcast group that it is still in
  std::string gpu;               // its UUID; empty on a CPU
  COHORT_FIELDS(buffers, shard, group, gpu)
};

struct Manifest {
  int64_t version = 0;
  std::vector<BufferInfo> buffers;
  std::vector<ShardInfo> shards;
  COHORT_FIELDS(version, buffers, shards)
};

/// A place in a broadcast group. The shards come first.
struct Seat {
  int64_t group = 0;
  int64_t rank = 0;
  int64_t size = 0;
  COHORT_FIELDS(group, rank, size)
};

/// Has a worker pause until its Sync, so that the whole group enters the broadcast together.
struct GetReady {
  COHORT_MESSAGE(GetReady)
};

struct Ready {
  std::optional<int64_t> group;  // this and the next: as in Offer
  std::string gpu;
  COHORT_MESSAGE(Ready, group, gpu)
};

struct Sync {
  Manifest manifest;
  std::optional<Seat> seat;  // unset: by the stream alone
  COHORT_MESSAGE(Sync, manifest, seat)
};

struct Synced {
  int64_t version = 0;
  int64_t bytes = 0;  // received
  std::optional<std::string> broadcast_error;
  COHORT_MESSAGE(Synced, version, bytes, broadcast_error)
};

/// From a worker to a shard's own socket, which answers in order.
struct Fetch {
  int64_t version = 0;
  int64_t buffer = 0;
  int64_t index = 0;
  std::optional<uint64_t> held;  // the checksum of what the worker has of that buffer's shard
  COHORT_MESSAGE(Fetch, version, buffer, index, held)
};

struct Bucket {
  bool is_delta = false;
  Bytes bytes;
  COHORT_MESSAGE(Bucket, is_delta, bytes)
};

/// To the store, which sets the value if there is one, and answers with what it holds.
struct Entry {
  std::string key;
  std::optional<Bytes> value;
  COHORT_MESSAGE(Entry, key, value)
};

// The text worker. It answers each request, and each Score when its rewards are done.

struct FindModel {
  std::string path;
  bool weights = false;                 // or only config.json, which is enough to refuse a model
  std::optional<std::string> revision;  // of the path
  std::optional<std::string> base;      // in place of the one that an adapter names
  std::string commit;                   // of the base, to which a resume keeps; or empty
  COHORT_MESSAGE(FindModel, path, weights, revision, base, commit)
};

struct ModelFound {
  std::string folder;
  std::string base;                    // the folder as a user names it, such as a hub id
  std::optional<std::string> adapter;  // set if the path is a PEFT adapter of that base
  std::string revision;                // empty unless the base is on the hub
  COHORT_MESSAGE(ModelFound, folder, base, adapter, revision)
};

struct RewardSource {
  std::string function;
  std::optional<std::string> name;
  std::string kwargs = "{}";  // JSON
  double timeout_s = 300;
  COHORT_FIELDS(function, name, kwargs, timeout_s)
};

struct DataSource {
  std::string path;  // a file, a folder, file.py:function or a hub id
  std::optional<std::string> name;
  std::optional<std::string> split;
  std::optional<std::string> revision;
  COHORT_FIELDS(path, name, split, revision)
};

struct DataOptions {
  std::vector<DataSource> train;
  std::vector<DataSource> eval;
  std::optional<std::string> map;
  std::string prompt_column = "prompt";
  std::optional<bool> chat;  // unset: only lists of messages
  std::optional<std::string> system_prompt;
  std::optional<std::string> chat_template;
  std::string chat_template_kwargs = "{}";  // JSON
  bool shuffle = true;
  std::optional<int64_t> max_prompt_tokens;
  std::optional<int64_t> max_eval_rows;
  COHORT_FIELDS(train, eval, map, prompt_column, chat, system_prompt, chat_template,
                chat_template_kwargs, shuffle, max_prompt_tokens, max_eval_rows)
};

struct RewardOptions {
  std::vector<RewardSource> sources;
  int64_t workers = 4;
  std::optional<std::string> python;
  COHORT_FIELDS(sources, workers, python)
};

struct Schedule {
  int64_t seed = 0;
  int64_t steps = 0;
  std::optional<double> epochs;  // in place of steps
  int64_t prompts_per_step = 0;
  int64_t max_completion_length = 0;
  int64_t num_generations = 0;
  COHORT_FIELDS(seed, steps, epochs, prompts_per_step, max_completion_length, num_generations)
};

struct Prepare {
  ModelFound model;
  int64_t embedding_rows = 0;
  DataOptions data;          // with max_prompt_tokens set
  std::string prompt_limit;  // where that number comes from, in words
  RewardOptions rewards;
  Schedule schedule;
  bool resumes = false;
  COHORT_MESSAGE(Prepare, model, embedding_rows, data, prompt_limit, rewards, schedule, resumes)
};

struct Prepared {
  int64_t vocab_size = 0;  // ids that both the tokenizer and the embedding have
  TokenIds eos_ids;
  int64_t rows = 0;
  int64_t steps = 0;
  std::vector<Prompt> eval_prompts;
  int64_t dropped_eval_rows = 0;
  std::vector<std::string> reward_names;
  std::string data_digest;
  std::vector<std::string> tokenizer_digests;  // its own; on a resume, also as it was once taken
  std::vector<std::string> reward_digests;     // of their files
  COHORT_MESSAGE(Prepared, vocab_size, eos_ids, rows, steps, eval_prompts, dropped_eval_rows,
                 reward_names, data_digest, tokenizer_digests, reward_digests)
};

struct Draw {
  int64_t cursor = 0;  // rows consumed so far, over all epochs
  int64_t first_group = 0;
  int64_t count = 0;
  COHORT_MESSAGE(Draw, cursor, first_group, count)
};

struct Drawn {
  std::vector<Prompt> prompts;
  int64_t cursor = 0;  // past the dropped rows too
  COHORT_MESSAGE(Drawn, prompts, cursor)
};

struct Score {
  int64_t step = 0;
  int64_t group = 0;
  int64_t row = 0;
  std::vector<TokenIds> completions;
  TokenIds prompt;
  COHORT_MESSAGE(Score, step, group, row, completions, prompt)
};

/// One function failed on the members from `first` to before `end`.
struct RewardFault {
  size_t reward = 0;
  size_t first = 0;
  size_t end = 0;
  std::string summary;  // a sentence
  std::string traceback;
  COHORT_FIELDS(reward, first, end, summary, traceback)
};

struct LoggedMetric {
  std::string name;
  double value = 0;
  COHORT_FIELDS(name, value)
};

struct Scored {
  int64_t group = 0;
  std::string prompt;    // decoded from the ids that the model read
  std::string question;  // its last message alone
  std::optional<std::string> data_source;
  std::vector<std::string> completions;
  std::vector<std::vector<std::optional<double>>> rewards;  // [completions, functions]
  std::vector<RewardFault> faults;
  std::vector<LoggedMetric> metrics;
  std::vector<std::string> extras;  // a JSON object for each completion
  double seconds = 0;
  COHORT_MESSAGE(Scored, group, prompt, question, data_source, completions, rewards, faults,
                 metrics, extras, seconds)
};

// A rank or a rollout worker.

/// All that a worker needs besides the weights, so it reads no file.
struct Enlist {
  std::string config;    // as in config.yaml
  std::string settings;  // the model's config.json
  int64_t vocab_size = 0;
  TokenIds eos_ids;
  Site site;
  std::vector<std::string> lora_excluded;  // as in LoraConfig
  COHORT_MESSAGE(Enlist, config, settings, vocab_size, eos_ids, site, lora_excluded)
};

struct Load {
  Enlist sampling;
  ModelFound model;
  std::string fingerprint;                // of the weights, as the first machine sees them
  std::optional<std::string> checkpoint;  // to resume from
  bool is_frozen = false;                 // it will only sample
  COHORT_MESSAGE(Load, sampling, model, fingerprint, checkpoint, is_frozen)
};

struct Loaded {
  COHORT_MESSAGE(Loaded)
};

/// Hands the learner's weights to the rank's own sampler, or offers them to workers.
struct Publish {
  int64_t version = 0;
  bool with_deltas = false;
  COHORT_MESSAGE(Publish, version, with_deltas)
};

struct Published {
  int64_t version = 0;
  int64_t bytes = 0;           // gathered for its own sampler
  std::optional<Offer> offer;  // from the first replica, in a run that takes workers
  COHORT_MESSAGE(Published, version, bytes, offer)
};

/// Answered by one Sampled for each prompt.
struct Sample {
  int64_t version = 0;
  std::vector<Prompt> prompts;
  COHORT_MESSAGE(Sample, version, prompts)
};

struct Sampled {
  Group group;
  COHORT_MESSAGE(Sampled, group)
};

/// Asks for the gradient of a minibatch, and changes no weight.
struct Train {
  std::vector<Group> groups;  // this rank's share
  int64_t passes = 0;         // the most micro-batches of any rank
  double token_weight = 0;    // in the loss of the whole batch
  double loss_scale = 1;
  int64_t minibatch = 0;
  bool is_first = true;  // of its batch, so the weights are still those of lp_old
  COHORT_MESSAGE(Train, groups, passes, token_weight, loss_scale, minibatch, is_first)
};

/// Has a rank keep lp_old for a later minibatch. It has no answer.
struct Observe {
  Train share;
  COHORT_MESSAGE(Observe, share)
};

/// Sums over the tokens that one rank computed.
struct Trained {
  double tokens = 0;
  double loss = 0;
  double kl = 0;
  double clipped = 0;
  double gap = 0;
  double gap_max = 0;
  double grad_squares = 0;  // of its shard of the whole batch's gradient, unscaled
  COHORT_MESSAGE(Trained, tokens, loss, kl, clipped, gap, gap_max, grad_squares)
};

/// Applies that gradient. All ranks get it or none, so a Save finds them at the same step.
struct Update {
  int64_t number = 0;  // from 1
  double learning_rate = 0;
  double grad_norm = 0;
  COHORT_MESSAGE(Update, number, learning_rate, grad_norm)
};

/// Sums over one rank's shard.
struct Updated {
  double meant = 0;    // weights whose update was not 0
  double lost = 0;     // of those, the ones whose master was rounded back to where it was
  double moved = 0;    // Σ (the master's change)²
  double visible = 0;  // Σ the value's change · the master's change
  COHORT_MESSAGE(Updated, meant, lost, moved, visible)
};

using Message =
    std::variant<Hello, Failure, OpenLog, Save, Saved, Stop, Working, Lost, Farewell, Arrived,
                 Start, Signalled, GetReady, Ready, Sync, Synced, Fetch, Bucket, Entry, FindModel,
                 ModelFound, Prepare, Prepared, Draw, Drawn, Score, Scored, Enlist, Load, Loaded,
                 Publish, Published, Sample, Sampled, Train, Observe, Trained, Update, Updated>;

inline std::string_view name_of(const Message& message) {
  return std::visit([]<typename T>(const T&) { return T::kName; }, message);
}

/// A message with the peer that sent it, or that it is for.
struct Envelope {
  std::string peer;
  Message message;
};

}  // namespace cohort::comm
