#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "comm/protocol/fields.h"
#include "comm/protocol/trajectory.h"
#include "comm/protocol/turns.h"

/// Requests to the text worker, the Python process that holds the data, the tokenizer and the
/// rewards. python/cohort/messages.py declares the same structs.
namespace cohort::comm {

/// Whether a setting names no file, but an object of the script that started the run.
inline bool is_of_script(std::string_view reference) { return reference.starts_with("<script>:"); }

/// Asks for a model's folder, which the text worker downloads if it is on the hub.
struct FindModel {
  std::string path;
  bool weights = false;  // false fetches only the small files, which suffice to refuse a model
  std::optional<std::string> revision;  // of `path` on the hub
  std::optional<std::string> base;      // replaces the base model that an adapter names
  std::string commit;                   // the base's commit that a resumed run used, or empty
  std::string key = "model.path";       // for errors
  COHORT_MESSAGE(FindModel, path, weights, revision, base, commit, key)
};

struct ModelFound {
  std::string folder;                  // of the base model
  std::string base;                    // that model as a user names it, such as a hub id
  std::optional<std::string> adapter;  // the adapter's folder, if the path was a PEFT adapter
  std::string revision;                // the base's commit on the hub, or empty
  COHORT_MESSAGE(ModelFound, folder, base, adapter, revision)
};

/// One item of the config's `rewards`.
struct RewardSource {
  std::string function;
  std::optional<std::string> name;
  std::string kwargs = "{}";  // JSON
  double timeout_s = 300;
  std::optional<std::string> model;  // a sequence classifier, in place of `function`
  std::string device = "cpu";        // of that model
  COHORT_FIELDS(function, name, kwargs, timeout_s, model, device)
};

/// One item of the config's `data.train`, `data.eval` or `warmup.data`.
struct DataSource {
  std::string path;  // a file, a folder, file.py:function or a hub id
  std::optional<std::string> name;
  std::optional<std::string> split;
  std::optional<std::string> revision;
  std::optional<double> weight;  // its share of the rows that are drawn
  COHORT_FIELDS(path, name, split, revision, weight)
};

/// The config's `data` section.
struct DataOptions {
  std::vector<DataSource> train;
  std::vector<DataSource> eval;
  std::optional<std::string> map;
  std::string prompt_column = "prompt";
  std::optional<bool> chat;  // unset: apply the chat template only to lists of messages
  std::optional<std::string> system_prompt;
  std::optional<std::string> chat_template;
  std::string chat_template_kwargs = "{}";  // JSON
  bool shuffle = true;
  std::optional<int64_t> max_prompt_tokens;
  std::optional<int64_t> max_eval_rows;
  std::optional<std::string> filter;
  std::optional<std::string> curriculum;
  std::string curriculum_kwargs = "{}";  // JSON
  std::optional<std::string> image_column;
  std::string processor_kwargs = "{}";  // JSON
  COHORT_FIELDS(train, eval, map, prompt_column, chat, system_prompt, chat_template,
                chat_template_kwargs, shuffle, max_prompt_tokens, max_eval_rows, filter, curriculum,
                curriculum_kwargs, image_column, processor_kwargs)
};

struct RewardOptions {
  std::vector<RewardSource> sources;
  int64_t workers = 4;                // the number of reward processes
  std::optional<std::string> python;  // their interpreter
  COHORT_FIELDS(sources, workers, python)
};

/// The settings that decide which rows each step gets, and what rewards see as `trainer_state`.
struct Schedule {
  int64_t seed = 0;
  int64_t steps = 0;
  std::optional<double> epochs;  // if set, it decides the steps
  int64_t prompts_per_step = 0;
  int64_t max_completion_length = 0;
  int64_t num_generations = 0;
  std::optional<int64_t> updates;  // if set, rewards count in updates rather than in steps
  int64_t updates_per_step = 1;
  COHORT_FIELDS(seed, steps, epochs, prompts_per_step, max_completion_length, num_generations,
                updates, updates_per_step)
};

/// A loss that is written in Python.
struct LossSource {
  std::string function;
  std::string kwargs;  // JSON
  std::string grpo;    // JSON: that section of the config
  double timeout_s = 0;
  COHORT_FIELDS(function, kwargs, grpo, timeout_s)
};

struct WarmupSource {
  std::vector<DataSource> data;
  int64_t max_tokens = 0;  // of a sequence
  COHORT_FIELDS(data, max_tokens)
};

/// Of a model that reads images.
struct TowerOptions {
  int32_t placeholder = 0;  // its id
  bool may_use_gpu = false;
  bool is_fp32 = false;  // the precision mode
  COHORT_FIELDS(placeholder, may_use_gpu, is_fp32)
};

/// Tells the text worker to load the tokenizer, the data and the rewards.
struct Prepare {
  ModelFound model;
  int64_t embedding_rows = 0;
  DataOptions data;          // with max_prompt_tokens set
  std::string prompt_limit;  // where max_prompt_tokens comes from, in words for an error
  RewardOptions rewards;
  Schedule schedule;
  bool resumes = false;
  std::vector<std::string> stop;  // rollout.stop
  bool is_wrapped = false;        // so the user may expect the model to read images
  EpisodeOptions episodes;
  TokenIds eos_ids;                      // of the models' configs
  bool serves = false;                   // a Serve will follow, and no data or rewards are needed
  std::optional<std::string> advantage;  // a user's function
  std::optional<ModelFound> teacher;     // whose vocabulary must be the model's
  std::optional<LossSource> loss;
  std::optional<WarmupSource> warmup;
  std::optional<TowerOptions> tower;
  std::vector<std::string> loggers;  // whose packages must be installed
  COHORT_MESSAGE(Prepare, model, embedding_rows, data, prompt_limit, rewards, schedule, resumes,
                 stop, is_wrapped, episodes, eos_ids, serves, advantage, teacher, loss, warmup,
                 tower, loggers)
};

/// A stretch of an episode's or a demonstration's text, which the loss either covers or leaves out.
struct MaskedText {
  std::string text;
  int64_t tokens = 0;
  bool mask = false;
  COHORT_FIELDS(text, tokens, mask)
};

/// Digests of all that the text worker reads. They depend on no path.
struct TextDigests {
  std::string tokenizer;      // its files
  std::string train;          // every row of the sources
  std::string eval;           // the same, and which rows are evaluated
  std::string reward_models;  // their weights and settings
  std::string reward_code;    // the user's files that rewards, tools and environments have imported
  std::string other_code;     // those of the data's and the algorithm's functions
  std::string warmup;         // its rows, or empty
  COHORT_FIELDS(tokenizer, train, eval, reward_models, reward_code, other_code, warmup)
  bool operator==(const TextDigests&) const = default;
};

struct Prepared {
  int64_t vocab_size = 0;  // the number of ids that both the tokenizer and the embedding have
  TokenIds eos_ids;        // of the tokenizers
  int64_t rows = 0;        // of the training data
  int64_t steps = 0;
  std::vector<Prompt> eval_prompts;
  std::vector<std::string> warnings;  // of rows that are left out
  /// The config's rewards, and then the environment's or the agent's own, if there is one.
  std::vector<std::string> reward_names;
  std::string data_digest;
  /// The tokenizer's digest, and on a resume its alternative forms. A checkpoint may match any.
  std::vector<std::string> tokenizer_digests;
  std::vector<std::string>
      reward_digests;                     // of each reward's file, and then of the episodes' files
  std::vector<int64_t> prompt_lengths;    // in tokens, of the training prompts read so far
  std::vector<std::string> token_bytes;   // each id's part of the text, if there are stop strings
  std::vector<MaskedText> example_turns;  // made up, to show how an episode is rendered
  TextDigests digests;
  std::vector<std::string> loss_arguments;  // that a loss in Python names
  bool keeps_state = false;      // there is a curriculum, or a reward or an environment has a state
  bool scores_in_order = false;  // one of the latter has, which must not depend on timing
  std::vector<MaskedText> example_demonstration;  // the warm-up's first
  int64_t longest_demonstration = 0;              // in tokens, of those that were checked
  COHORT_MESSAGE(Prepared, vocab_size, eos_ids, rows, steps, eval_prompts, warnings, reward_names,
                 data_digest, tokenizer_digests, reward_digests, prompt_lengths, token_bytes,
                 example_turns, digests, loss_arguments, keeps_state, scores_in_order,
                 example_demonstration, longest_demonstration)
};

/// Asks for the next prompts of the training data.
struct FetchPrompts {
  int64_t cursor = 0;  // the number of rows consumed so far, over all epochs
  int64_t first_group = 0;
  int64_t count = 0;
  int64_t step = 0;
  int64_t trained_groups = 0;  // whose rows are no longer needed
  COHORT_MESSAGE(FetchPrompts, cursor, first_group, count, step, trained_groups)
};

struct PromptsFetched {
  std::vector<Prompt> prompts;
  int64_t cursor = 0;  // after these prompts, and after any rows that were dropped
  COHORT_MESSAGE(PromptsFetched, prompts, cursor)
};

/// Asks for the features of a prompt's images. Prompts come without them, as they are large.
struct EncodeImages {
  Prompt prompt;
  COHORT_MESSAGE(EncodeImages, prompt)
};

struct ImagesEncoded {
  int64_t group = 0;
  Images images;
  COHORT_MESSAGE(ImagesEncoded, group, images)
};

/// Asks for the prompts of an evaluation, in a run that a script leads.
struct FetchEvalPrompts {
  bool of_script = false;  // the rows that it has just chosen, rather than data.eval
  COHORT_MESSAGE(FetchEvalPrompts, of_script)
};

struct EvalPromptsFetched {
  std::vector<Prompt> prompts;
  COHORT_MESSAGE(EvalPromptsFetched, prompts)
};

/// Asks for the first usable row of the data as it is stored, and for the ids of these completions.
struct FetchExample {
  std::vector<std::string> completions;
  COHORT_MESSAGE(FetchExample, completions)
};

struct ExampleFetched {
  Prompt prompt;
  std::vector<TokenIds> completions;  // each ends as a model's does, with an EOS
  COHORT_MESSAGE(ExampleFetched, prompt, completions)
};

/// Asks for one group's rewards. The answer comes when they are done, so in any order. For a group
/// that it has played, the text worker scores the episodes that it has kept.
struct Score {
  int64_t step = 0;
  int64_t group = 0;
  int64_t row = 0;
  std::vector<TokenIds> completions;
  TokenIds prompt;
  bool joins_next = false;  // a script's rewards get it in one call with the next Score's group
  COHORT_MESSAGE(Score, step, group, row, completions, prompt, joins_next)
};

/// One reward function failed on a group's completions in the range [first, end).
struct RewardFault {
  size_t reward = 0;  // the function's index
  size_t first = 0;
  size_t end = 0;
  std::string summary;  // one sentence
  std::string traceback;
  bool lost_process = false;  // an episode failed as its process died, which one call can cause
  COHORT_FIELDS(reward, first, end, summary, traceback, lost_process)
};

/// A metric that a reward function logged.
struct LoggedMetric {
  std::string name;
  double value = 0;
  COHORT_FIELDS(name, value)
};

/// One part of an episode, in words.
struct Transcript {
  std::string prompt;
  std::string completion;
  std::string messages;  // JSON, of those after the prompt
  int64_t turns = 0;     // of the model
  bool has_tools = false;
  int64_t calls = 0;
  int64_t failed_calls = 0;
  std::optional<std::string> error;  // why the episode failed
  COHORT_FIELDS(prompt, completion, messages, turns, has_tools, calls, failed_calls, error)
};

struct Scored {
  int64_t group = 0;
  std::string prompt;    // decoded from the ids that the model read
  std::string question;  // the prompt's last message, for the terminal
  std::optional<std::string> data_source;
  std::vector<std::string> completions;                     // by member
  std::vector<std::vector<std::optional<double>>> rewards;  // [members, functions]
  std::vector<RewardFault> faults;
  std::vector<LoggedMetric> metrics;
  std::vector<std::string> extras;      // for each member, a JSON object of what rewards logged
  double seconds = 0;                   // spent inside the reward functions
  std::vector<Transcript> transcripts;  // for each completion of a Played, and otherwise none
  std::string columns = "{}";  // JSON: the start of the row's other columns, such as its answer
  std::vector<std::string> thumbnails;  // of the prompt's pictures, as data URLs
  COHORT_MESSAGE(Scored, group, prompt, question, data_source, completions, rewards, faults,
                 metrics, extras, seconds, transcripts, columns, thumbnails)

  [[nodiscard]] bool has_failed(size_t member, size_t function) const {
    return std::ranges::any_of(faults, [&](const RewardFault& fault) {
      return fault.reward == function && fault.first <= member && member < fault.end;
    });
  }
};

}  // namespace cohort::comm
