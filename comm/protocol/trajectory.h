#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "comm/protocol/fields.h"
#include "comm/protocol/image.h"

/// Prompts and completions, as they travel from the text worker to a sampler and on to the learner.
namespace cohort::comm {

using TokenIds = std::vector<int32_t>;

/// The experts that a sampler chose for some tokens: for each token in turn, those of each layer.
/// It is empty for a model without experts.
using ExpertIds = std::vector<uint8_t>;

/// The number of an evaluation's first group. Training numbers its groups from 0.
constexpr int64_t kFirstEvalGroup = -(int64_t{1} << 40);

constexpr bool is_eval(int64_t group) { return group < 0; }

/// A prompt is its ids and its images: equal ids alone may stand for different pictures.
struct Prompt {
  int64_t group = 0;  // the number of its group, in the order of the data over the whole run
  int64_t row = 0;    // its row in the data set
  TokenIds ids;
  ExpertIds experts;  // set only on its way to the learner, from a completion's `prompt_experts`
  Images images;
  COHORT_FIELDS(group, row, ids, experts, images)
};

/// One sampled sequence. The first four vectors have one entry for each token.
///
/// An episode is one completion, with the tools' results among its ids, unless an agent rewrites
/// its history: that begins a further part. An episode that failed before its first turn has no
/// ids.
struct Completion {
  TokenIds ids;
  std::vector<float> logprobs;    // as the sampler computed them, or 0 for an id that it was given
  std::vector<int64_t> versions;  // the version of the weights that sampled the token
  std::vector<bool> mask;         // true for the tokens that the loss covers
  double entropy = 0;             // summed over the tokens
  bool stopped = false;           // it ended at an EOS token, not at the length limit
  TokenIds prompt;                // an episode's own, in place of its group's; otherwise empty
  int64_t part = 0;               // above 0, it belongs to the member of the completion before it
  ExpertIds experts;         // of the sequence's ids after its prompt, as far as they were computed
  ExpertIds prompt_experts;  // at least one completion of each prompt has them
  std::vector<double> token_advantages;  // one for each id, if a user's function gave those
  Images images;                         // an episode's own, in its prompt and among its ids
  COHORT_FIELDS(ids, logprobs, versions, mask, entropy, stopped, prompt, part, experts,
                prompt_experts, token_advantages, images)

  [[nodiscard]] int64_t loss_tokens() const { return std::count(mask.begin(), mask.end(), true); }
};

/// A prompt with the completions that GRPO compares with each other.
struct Group {
  Prompt prompt;
  std::vector<Completion> completions;
  std::vector<double> advantages;  // one for each completion, or empty until the batch is scored
  double weight = 1;               // of its tokens in the loss, beside those of other groups
  COHORT_FIELDS(prompt, completions, advantages, weight)

  [[nodiscard]] const TokenIds& prompt_of(const Completion& completion) const {
    return completion.prompt.empty() ? prompt.ids : completion.prompt;
  }

  /// Those of the whole sequence.
  [[nodiscard]] const Images& images_of(const Completion& completion) const {
    return completion.images.empty() ? prompt.images : completion.images;
  }

  /// The member that each completion belongs to.
  [[nodiscard]] std::vector<size_t> members() const {
    std::vector<size_t> result;
    result.reserve(completions.size());
    for (const Completion& completion : completions)
      result.push_back(result.empty() ? 0 : result.back() + (completion.part == 0 ? 1 : 0));
    return result;
  }

  /// Each member's sampled tokens, in all its parts.
  [[nodiscard]] std::vector<int64_t> lengths() const {
    std::vector<int64_t> result;
    for (const Completion& completion : completions) {
      if (result.empty() || completion.part == 0) result.push_back(0);
      result.back() += completion.loss_tokens();
    }
    return result;
  }
};

}  // namespace cohort::comm
