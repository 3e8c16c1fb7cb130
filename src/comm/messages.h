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

using TokenIds = std::vector<int32_t>;

struct Prompt {
  int64_t group = 0;  // its place in the run, from 0
  int64_t row = 0;    // in the data set
  TokenIds ids;
  COHORT_FIELDS(group, row, ids)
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
  std::vector<double> advantages;  // empty until the group is scored
  COHORT_FIELDS(prompt, completions, advantages)
};

// Any peer.

struct Hello {
  COHORT_MESSAGE(Hello)
};

struct Failure {
  bool bad_input = false;
  std::string text;
  COHORT_MESSAGE(Failure, bad_input, text)
};

struct OpenLog {
  std::string file;
  COHORT_MESSAGE(OpenLog, file)
};

/// A rank writes its shard of the learner's state, and the text worker the tokenizer. A rank
/// answers in the midst of other work too.
struct Save {
  std::string folder;
  COHORT_MESSAGE(Save, folder)
};

struct Saved {
  COHORT_MESSAGE(Saved)
};

struct Stop {
  COHORT_MESSAGE(Stop)
};

// The text worker. Each request is followed by its answer.

struct FindModel {
  std::string path;
  bool weights = false;  // or only config.json, which is enough to refuse a model
  std::string revision;  // the commit of a base on the hub; empty: the newest
  COHORT_MESSAGE(FindModel, path, weights, revision)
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
  COHORT_FIELDS(function, name)
};

struct DataOptions {
  std::vector<std::string> train;
  std::string prompt_column = "prompt";
  std::optional<bool> chat;  // unset: only lists of messages
  std::optional<std::string> system_prompt;
  std::string chat_template_kwargs = "{}";  // JSON
  bool shuffle = true;
  std::optional<int64_t> max_prompt_tokens;
  COHORT_FIELDS(train, prompt_column, chat, system_prompt, chat_template_kwargs, shuffle,
                max_prompt_tokens)
};

struct Prepare {
  ModelFound model;
  int64_t embedding_rows = 0;
  DataOptions data;          // with max_prompt_tokens set
  std::string prompt_limit;  // where that number comes from, in words
  std::vector<RewardSource> rewards;
  int64_t seed = 0;
  int64_t steps = 0;
  COHORT_MESSAGE(Prepare, model, embedding_rows, data, prompt_limit, rewards, seed, steps)
};

struct Prepared {
  int64_t vocab_size = 0;  // ids that both the tokenizer and the embedding have
  TokenIds eos_ids;
  int64_t rows = 0;
  std::vector<std::string> reward_names;
  std::string data_digest;
  std::string tokenizer_digest;
  std::vector<std::string> reward_digests;  // of their files
  COHORT_MESSAGE(Prepared, vocab_size, eos_ids, rows, reward_names, data_digest, tokenizer_digest,
                 reward_digests)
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
  COHORT_MESSAGE(Score, step, group, row, completions)
};

struct Scored {
  int64_t group = 0;
  std::string prompt;    // as the model read it
  std::string question;  // its last message alone
  std::vector<std::string> completions;
  std::vector<std::vector<std::optional<double>>> rewards;  // [completions, functions]
  double seconds = 0;
  COHORT_MESSAGE(Scored, group, prompt, question, completions, rewards, seconds)
};

// A rank.

struct Load {
  std::string config;  // as in config.yaml
  ModelFound model;
  int64_t vocab_size = 0;
  TokenIds eos_ids;
  std::string meeting_folder;             // where the ranks find each other
  std::optional<std::string> checkpoint;  // to resume from
  COHORT_MESSAGE(Load, config, model, vocab_size, eos_ids, meeting_folder, checkpoint)
};

struct Loaded {
  COHORT_MESSAGE(Loaded)
};

/// Hands the learner's weights to the sampler.
struct Publish {
  int64_t version = 0;
  COHORT_MESSAGE(Publish, version)
};

struct Published {
  int64_t version = 0;
  int64_t bytes = 0;
  COHORT_MESSAGE(Published, version, bytes)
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

/// Asks for the gradient of a batch, and changes no weight.
struct Train {
  std::vector<Group> groups;  // this rank's share
  int64_t passes = 0;         // the most micro-batches of any rank
  double token_weight = 0;    // in the loss of the whole batch
  double loss_scale = 1;
  COHORT_MESSAGE(Train, groups, passes, token_weight, loss_scale)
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

struct Updated {
  COHORT_MESSAGE(Updated)
};

/// Shows that long work is advancing.
struct Working {
  COHORT_MESSAGE(Working)
};

using Message = std::variant<Hello, Failure, OpenLog, Save, Saved, Stop, FindModel, ModelFound,
                             Prepare, Prepared, Draw, Drawn, Score, Scored, Load, Loaded, Publish,
                             Published, Sample, Sampled, Train, Trained, Update, Updated, Working>;

inline std::string_view name_of(const Message& message) {
  return std::visit([]<typename T>(const T&) { return T::kName; }, message);
}

/// A message with the peer that sent it, or that it is for.
struct Envelope {
  std::string peer;
  Message message;
};

}  // namespace cohort::comm
