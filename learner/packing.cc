#include "learner/packing.h"

#include <algorithm>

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
  const auto first = static_cast<int32_t>(batch.targets.size());
  for (int32_t token = 0; token <= rows.length; ++token) {
    if (!completion.mask[token]) continue;
    batch.outputs.push_back(token == 0 ? prompt.end() - 1 : rows.begin + token - 1);
    batch.targets.push_back(completion.ids[token]);
    batch.completions.push_back(first);
    batch.advantages.push_back(advantage);
    batch.sampler_logprobs.push_back(completion.logprobs[token]);
  }
}

int64_t count_loss_tokens(const comm::Completion& completion) {
  return std::count(completion.mask.begin(), completion.mask.end(), true);
}

/// A completion that has a gradient.
struct Work {
  const comm::Group* group;
  size_t member;
  double tokens;  // its own, plus an equal part of its prompt's
};

std::vector<Work> work_of(std::span<const comm::Group> groups, const GrpoOptions& options) {
  std::vector<Work> all;
  for (const comm::Group& group : groups) {
    const size_t first = all.size();
    for (size_t member = 0; member < group.completions.size(); ++member) {
      const comm::Completion& completion = group.completions[member];
      if (count_loss_tokens(completion) > 0 &&
          (group.advantages[member] != 0 || options.beta != 0)) {
        all.push_back({&group, member, static_cast<double>(completion.ids.size())});
      }
    }
    for (Work& work : std::span(all).subspan(first)) {
      work.tokens +=
          static_cast<double>(group.prompt.ids.size()) / static_cast<double>(all.size() - first);
    }
  }
  return all;
}

/// Some consecutive completions of one group, which share a copy of its prompt.
struct Slice {
  const comm::Group* group;
  size_t first;
  size_t end;
};

/// Decides which completions each micro-batch holds, from their lengths alone.
///
/// Completions are taken in order, and one that does not fit starts a new micro-batch. Each costs
/// its length less one, since its last token is never an input, and the first of its group in a
/// micro-batch also pays for the prompt. Splitting a group therefore computes its prompt twice. To
/// avoid that for a long prompt (over an eighth of `max_tokens`), a group that can fit in one
/// micro-batch starts a new one unless all of it fits in the current one.
std::vector<std::vector<Slice>> plan_micro_batches(std::span<const comm::Group> groups,
                                                   int64_t max_tokens) {
  std::vector<std::vector<Slice>> batches;
  int64_t tokens = 0;  // in the last micro-batch
  for (const comm::Group& group : groups) {
    const int64_t prompt = std::ssize(group.prompt.ids);
    int64_t whole = prompt;
    for (const comm::Completion& completion : group.completions)
      whole += std::ssize(completion.ids) - 1;
    // Computing a long prompt twice costs more than another pass does.
    const bool stays_whole = whole <= max_tokens && 8 * prompt > max_tokens;
    for (size_t member = 0; member < group.completions.size(); ++member) {
      const int64_t own = std::ssize(group.completions[member].ids) - 1;
      const int64_t needed = member > 0 ? own : stays_whole ? whole : prompt + own;
      if (batches.empty() || tokens + needed > max_tokens) {
        batches.emplace_back();
        tokens = 0;
      }
      if (member == 0 || batches.back().empty()) {
        batches.back().push_back({&group, member, member});
        tokens += prompt;
      }
      ++batches.back().back().end;
      tokens += own;
    }
  }
  return batches;
}

std::vector<comm::Share> share_minibatch(std::span<const comm::Group> groups,
                                         const Options& options) {
  const std::vector<Work> all = work_of(groups, options.grpo);
  double total = 0;
  for (const Work& work : all) total += work.tokens;

  // The work is laid end to end, and a completion goes to the rank that holds its middle.
  std::vector<comm::Share> shares(options.ranks);
  double done = 0;
  for (const auto& [group, member, tokens] : all) {
    const double place = (done + (tokens / 2)) / total * static_cast<double>(options.ranks);
    std::vector<comm::Group>& share = shares[static_cast<size_t>(place)].groups;
    if (share.empty() || share.back().prompt.group != group->prompt.group) {
      share.push_back({group->prompt});
    }
    share.back().completions.push_back(group->completions[member]);
    share.back().advantages.push_back(group->advantages[member]);
    done += tokens;
  }

  int64_t passes = 0;
  for (const comm::Share& share : shares) {
    passes =
        std::max(passes, std::ssize(plan_micro_batches(share.groups, options.micro_batch_tokens)));
  }
  for (comm::Share& share : shares) share.passes = passes;
  return shares;
}

}  // namespace

Shares split_batch(std::vector<comm::Group> groups, const Options& options,
                   int64_t max_completion_length) {
  const GrpoOptions& grpo = options.grpo;
  Shares shares;
  int64_t completions = 0;
  for (comm::Group& group : groups) {
    for (comm::Completion& completion : group.completions) {
      if (grpo.mask_truncated_completions && !completion.stopped)
        completion.mask.assign(completion.mask.size(), false);
      shares.loss_tokens += count_loss_tokens(completion);
      ++completions;
    }
  }
  const int64_t denominator = grpo.averages_completions() ? completions
                              : grpo.loss_type == LossType::kDrGrpo
                                  ? completions * max_completion_length
                                  : std::max<int64_t>(1, shares.loss_tokens);
  for (int64_t index = 0; index < grpo.minibatches; ++index) {
    const auto border = [&](int64_t at) {
      return groups.begin() + (std::ssize(groups) * at / grpo.minibatches);
    };
    auto& requests = shares.minibatches.emplace_back(
        share_minibatch({border(index), border(index + 1)}, options));
    for (comm::Share& request : requests) {
      request.token_weight =
          static_cast<double>(grpo.minibatches) / static_cast<double>(denominator);
      request.minibatch = index;
    }
  }
  return shares;
}

std::vector<MicroBatch> pack(std::span<const comm::Group> groups, int64_t max_tokens) {
  std::vector<MicroBatch> batches;
  for (const std::vector<Slice>& slices : plan_micro_batches(groups, max_tokens)) {
    MicroBatch& batch = batches.emplace_back();
    for (const auto& [group, first, end] : slices) {
      const Span prompt = append(batch, group->prompt.ids, {});
      for (size_t member = first; member < end; ++member)
        append_completion(batch, prompt, group->completions[member], group->advantages[member]);
    }
  }
  return batches;
}

}  // namespace cohort::learner
