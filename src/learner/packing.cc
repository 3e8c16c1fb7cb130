#include "learner/packing.h"

#include <algorithm>
#include <optional>

namespace cohort::learner {
namespace {

using policy::Span;

Span append(MicroBatch& batch, std::span<const int32_t> ids, Span prefix) {
  const Span rows{static_cast<int32_t>(batch.ids.size()), static_cast<int32_t>(ids.size())};
  batch.ids.insert(batch.ids.end(), ids.begin(), ids.end());
  if (rows.length > 0) batch.segments.push_back({rows, prefix, rows});
  return rows;
}

void append_completion(MicroBatch& batch, Span prompt, const comm::Completion& completion,
                       double advantage) {
  // The last token predicts nothing, so it is not an input.
  const Span rows =
      append(batch, std::span(completion.ids).first(completion.ids.size() - 1), prompt);
  for (int32_t token = 0; token <= rows.length; ++token) {
    if (!completion.mask[token]) continue;
    batch.outputs.push_back(token == 0 ? prompt.end() - 1 : rows.begin + token - 1);
    batch.targets.push_back(completion.ids[token]);
    batch.advantages.push_back(advantage);
    batch.sampler_logprobs.push_back(completion.logprobs[token]);
  }
}

int64_t covered(const comm::Completion& completion) {
  return std::count(completion.mask.begin(), completion.mask.end(), true);
}

}  // namespace

int64_t loss_tokens(std::span<const comm::Group> groups) {
  int64_t count = 0;
  for (const comm::Group& group : groups) {
    for (const comm::Completion& completion : group.completions) count += covered(completion);
  }
  return count;
}

std::vector<MicroBatch> pack(std::span<const comm::Group> groups, int64_t max_tokens,
                             bool skip_zero_advantage) {
  std::vector<MicroBatch> batches;
  for (const comm::Group& group : groups) {
    std::optional<Span> prompt;  // its rows in the last micro-batch
    for (size_t member = 0; member < group.completions.size(); ++member) {
      const comm::Completion& completion = group.completions[member];
      const double advantage = group.advantages[member];
      if ((skip_zero_advantage && advantage == 0) || covered(completion) == 0) continue;
      const int64_t added =
          std::ssize(completion.ids) - 1 + (prompt ? 0 : std::ssize(group.prompt.ids));
      if (batches.empty() || std::ssize(batches.back().ids) + added > max_tokens) {
        batches.emplace_back();
        prompt.reset();
      }
      if (!prompt) prompt = append(batches.back(), group.prompt.ids, {});
      append_completion(batches.back(), *prompt, completion, advantage);
    }
  }
  return batches;
}

}  // namespace cohort::learner
