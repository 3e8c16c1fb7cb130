#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "comm/protocol/fields.h"
#include "comm/protocol/trajectory.h"

/// Episodes of several turns. The text worker plays them, and asks for each of the model's turns.
/// The coordinator passes those requests on to a sampler. python/cohort/messages.py declares the
/// same structs.
namespace cohort::comm {

/// The keys of the config's `rollout` section that say how an episode is played.
struct EpisodeOptions {
  std::vector<std::string> tools;
  std::optional<std::string> environment;
  std::optional<std::string> agent;
  std::optional<int64_t> max_turns;
  double tool_timeout_s = 60;
  std::optional<std::string> tool_parser;  // a name, or the path of a JSON file
  int64_t tool_threads = 1;
  std::string environment_kwargs = "{}";  // JSON
  COHORT_FIELDS(tools, environment, agent, max_turns, tool_timeout_s, tool_parser, tool_threads,
                environment_kwargs)

  /// Whether the run plays episodes. Otherwise a sampler makes each whole group by itself.
  [[nodiscard]] bool is_on() const { return !tools.empty() || environment || agent; }
  /// Whether the environment brings its own tasks, held-out ones too, in place of rows.
  [[nodiscard]] bool has_tasks() const {
    return environment.value_or("").starts_with("verifiers:");
  }
};

/// Tells the text worker to play a group's episodes. It keeps them until their Score.
struct Play {
  int64_t group = 0;
  int64_t row = 0;
  int64_t members = 0;
  COHORT_MESSAGE(Play, group, row, members)
};

struct Played {
  int64_t group = 0;
  std::vector<Completion> completions;
  COHORT_MESSAGE(Played, group, completions)
};

/// What one turn may ask for, beside the run's own settings.
struct TurnOptions {
  std::optional<int64_t> max_tokens;
  std::vector<std::string> stop;
  std::optional<double> temperature;
  std::optional<uint64_t> seed;
  COHORT_FIELDS(max_tokens, stop, temperature, seed)
};

/// Asks for the turn that follows the prompt and `history`. It carries all ids, so any sampler can
/// serve it. One that still holds the sequence's keys computes only the ids that are new.
struct SampleTurn {
  Prompt prompt;         // with the images of `history` too
  int32_t sequence = 0;  // within the group; with the position, it decides the random numbers
  TokenIds history;
  TurnOptions options;
  COHORT_MESSAGE(SampleTurn, prompt, sequence, history, options)
};

/// A turn without ids tells that the sampler's KV cache has no room for the request's.
struct TurnSampled {
  int64_t group = 0;
  int32_t sequence = 0;
  Completion turn;
  COHORT_MESSAGE(TurnSampled, group, sequence, turn)
};

/// Tells a sampler that a group has had its last turn, and needs its keys no more. It has no
/// answer.
struct Forget {
  int64_t group = 0;
  COHORT_MESSAGE(Forget, group)
};

/// Tells the text worker to answer OpenAI's API on a loopback port, with one SampleTurn for each
/// request.
struct Serve {
  int64_t port = 0;  // 0 takes any free one
  std::string model;
  std::optional<std::string> key;         // unset: a random one
  std::map<std::string, double> filters;  // the sampler's, which a request cannot change
  COHORT_MESSAGE(Serve, port, model, key, filters)
};

struct Serving {
  std::string base_url;
  std::string key;
  COHORT_MESSAGE(Serving, base_url, key)
};

}  // namespace cohort::comm
