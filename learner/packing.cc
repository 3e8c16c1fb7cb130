#include "learner/packing.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <stdexcept>
#include <utility>

#include "learner/objective.h"

namespace cohort::learner {
namespace {

using policy::Span;

/// Adds one group's prompt to a micro-batch, and then some of its completions.
class GroupPacker {
 public:
  /// Of a held prompt, only the last token gets a row.
  GroupPacker(MicroBatch& batch, const comm::Group& group, size_t index, bool is_held)
      : batch_(batch),
        group_(group),
        index_(index),
        width_(std::ssize(group.prompt.experts) / std::ssize(group.prompt.ids)) {
    const comm::Prompt& prompt = group.prompt;
    const auto held = static_cast<int32_t>(is_held ? prompt.ids.size() - 1 : 0);
    prompt_ = append(std::span(prompt.ids).subspan(held), {}, {}, held);
    const auto first = prompt.experts.begin() + (held * width_);
    if (is_held && !batch.prompt_to_hold.empty()) {
      batch.held_experts.assign(prompt.experts.begin(), first);
      batch.held_copies = group.completions.size();
    }
    batch.experts.insert(batch.experts.end(), first, prompt.experts.end());
  }

  void add(size_t member) {
    const comm::Completion& completion = group_.completions[member];
    const auto [found, is_new] =
        rows_.try_emplace({completion.ids, completion.experts, completion.images});
    Span& rows = found->second;
    if (is_new) {  // the last token predicts nothing, so it is not an input
      rows = append(std::span(completion.ids).first(completion.ids.size() - 1), prompt_.own, member)
                 .tokens;
      append_experts(completion);
    }
    batch_.copies.resize(batch_.ids.size());
    for (const Span& span : {prompt_.tokens, rows}) {
      for (int32_t row = span.begin; row < span.end(); ++row) ++batch_.copies[row];
    }
    batch_.loss_rows.push_back({group_.prompt.group, group_.prompt.row});
    const auto first = static_cast<int32_t>(batch_.predictions.size());
    for (int32_t token = 0; token <= rows.length; ++token) {
      if (!completion.mask[token]) continue;
      const int32_t row = token == 0 ? prompt_.tokens.end() - 1 : rows.begin + token - 1;
      batch_.predictions.push_back(prediction(row, completion.ids[token]));
      batch_.completions.push_back(first);
      batch_.loss_rows.back().positions.push_back(token);
      batch_.advantages.push_back(completion.token_advantages.empty()
                                      ? group_.advantages[member]
                                      : completion.token_advantages[token]);
      batch_.weights.push_back(group_.weight);
      batch_.sampler_logprobs.push_back(completion.logprobs[token]);
    }
  }

 private:
  /// Appends ids in the next rows, and in the slots that follow any held ones.
  policy::Segment append(std::span<const int32_t> ids, Span prefix, std::optional<size_t> member,
                         int32_t held = 0) {
    const auto length = static_cast<int32_t>(ids.size());
    const policy::Segment segment{
        {static_cast<int32_t>(batch_.ids.size()), length},
        prefix,
        {batch_.ids.empty() ? 0 : batch_.segments.back().own.end(), held + length}};
    if (length == 0) return segment;
    batch_.ids.insert(batch_.ids.end(), ids.begin(), ids.end());
    batch_.segments.push_back(segment);
    batch_.owners.push_back({index_, member});
    batch_.images.push_back(member ? group_.images_of(group_.completions[*member])
                                   : group_.prompt.images);
    return segment;
  }

  /// Ids that follow an episode's last turn were never computed, and no log-prob depends on them,
  /// so they take expert 0.
  void append_experts(const comm::Completion& completion) {
    if (width_ == 0) return;
    // The token after the last known one is predicted from that, so it may be sampled too.
    const int64_t known = std::ssize(completion.experts) / width_;
    if (std::ranges::count(std::views::drop(completion.mask, known + 1), true) > 0)
      throw std::runtime_error("A sampler left out the experts of some tokens.");
    batch_.experts.insert(batch_.experts.end(), completion.experts.begin(),
                          completion.experts.end());
    for (size_t row = batch_.experts.size() / width_; row < batch_.ids.size(); ++row)
      batch_.unrouted.push_back(static_cast<int32_t>(row));
    batch_.experts.resize(batch_.ids.size() * width_);
  }

  int32_t prediction(int32_t row, int32_t target) {
    const auto [found, is_new] = predictions_.try_emplace({row, target}, batch_.targets.size());
    if (is_new) {
      batch_.outputs.push_back(row);
      batch_.targets.push_back(target);
    }
    return found->second;
  }

  MicroBatch& batch_;
  const comm::Group& group_;
  size_t index_;   // of the group in its share
  int64_t width_;  // the experts of one token
  policy::Segment prompt_;
  // Of each distinct completion.
  std::map<std::tuple<comm::TokenIds, comm::ExpertIds, comm::Images>, Span> rows_;
  std::map<std::pair<int32_t, int32_t>, int32_t> predictions_;
};

/// Splits each group whose episodes have prompts of their own into one group for each prompt.
std::vector<comm::Group> split_by_prompt(std::span<comm::Group> groups) {
  std::vector<comm::Group> all;
  for (comm::Group& group : groups) {
    std::map<std::pair<comm::TokenIds, comm::Images>, comm::Group> by_prompt;
    for (size_t index = 0; index < group.completions.size(); ++index) {
      comm::Completion& completion = group.completions[index];
      const comm::TokenIds& ids = group.prompt_of(completion);
      comm::Group& same =
          by_prompt[{ids, comm::images_before(group.images_of(completion), ids.size())}];
      // Only a sequence with further ones needs its own, which would travel once more.
      if (completion.images.empty() || std::cmp_less(completion.images.back().first, ids.size()))
        completion.images = {};
      completion.prompt = {};
      if (same.prompt.experts.empty()) same.prompt.experts = completion.prompt_experts;
      completion.prompt_experts = {};
      same.completions.push_back(std::move(completion));
      same.advantages.push_back(group.advantages[index]);
    }
    for (auto& [prompt, same] : by_prompt) {
      const auto& [ids, images] = prompt;
      same.prompt = {group.prompt.group, group.prompt.row, ids, same.prompt.experts, images};
      same.weight = group.weight;
      all.push_back(std::move(same));
    }
  }
  return all;
}

/// A completion that has a gradient.
struct Work {
  const comm::Group* group;
  size_t member;
  int64_t rank = 0;
};

std::vector<Work> work_of(std::span<const comm::Group> groups, const Options& options) {
  const bool trains_every_token = Objective(options).trains_every_token();
  std::vector<Work> all;
  for (const comm::Group& group : groups) {
    for (size_t member = 0; member < group.completions.size(); ++member) {
      const comm::Completion& completion = group.completions[member];
      const bool has_advantage =
          group.advantages[member] != 0 || !completion.token_advantages.empty();
      if (completion.loss_tokens() > 0 && (has_advantage || trains_every_token))
        all.push_back({&group, member});
    }
  }
  return all;
}

/// Fills one rank after the other with up to `max_tokens`, or with one longer completion. A rank
/// pays for the whole prompt of each group that it has any part of. Returns the ranks that it took.
int64_t fill_ranks(std::span<Work> all, int64_t max_tokens) {
  int64_t ranks = 0;
  int64_t tokens = 0;  // of the last rank
  const comm::Group* previous = nullptr;
  for (auto& [group, member, rank] : all) {
    const int64_t prompt = std::ssize(group->prompt.ids);
    const int64_t own = std::ssize(group->completions[member].ids);
    tokens += own + (std::exchange(previous, group) == group ? 0 : prompt);
    if (ranks == 0 || tokens > max_tokens) {
      ++ranks;
      tokens = prompt + own;
    }
    rank = ranks - 1;
  }
  return ranks;
}

/// The consecutive completions of one group that one micro-batch holds.
struct Slice {
  const comm::Group* group;
  size_t first;
  size_t end;
};

/// Holding a prompt takes a call of each block for it alone, and leaves the micro-batch before it
/// partly empty. For a short prompt that costs more than computing it again.
bool is_short(const comm::Prompt& prompt, int64_t max_tokens) {
  return 8 * std::ssize(prompt.ids) <= max_tokens;
}

/// The rows that a member adds to a micro-batch which holds its group's members from `first` on.
/// Its last token is never an input, and it shares the rows of one that it equals.
int64_t rows_added_by(const comm::Group& group, size_t member, size_t first) {
  const comm::Completion& own = group.completions[member];
  const auto is_equal = [&](const comm::Completion& other) {
    return other.ids == own.ids && other.experts == own.experts && other.images == own.images;
  };
  const auto earlier = std::span(group.completions).subspan(first, member - first);
  return std::ranges::any_of(earlier, is_equal) ? 0 : std::ssize(own.ids) - 1;
}

/// Decides which completions each micro-batch holds.
std::vector<std::vector<Slice>> plan_micro_batches(std::span<const comm::Group> groups,
                                                   int64_t max_tokens) {
  std::vector<std::vector<Slice>> batches;
  int64_t tokens = 0;  // of the last micro-batch, with any held prompt
  for (const comm::Group& group : groups) {
    const int64_t prompt = std::ssize(group.prompt.ids);
    int64_t whole = prompt;
    for (size_t member = 0; member < group.completions.size(); ++member)
      whole += rows_added_by(group, member, 0);
    for (size_t member = 0; member < group.completions.size(); ++member) {
      const int64_t own =
          rows_added_by(group, member, member == 0 ? 0 : batches.back().back().first);
      const int64_t to_begin = is_short(group.prompt, max_tokens) ? prompt + own : whole;
      const bool fits = member == 0 ? !batches.empty() && tokens + to_begin <= max_tokens
                                    : tokens + own <= max_tokens_with(prompt, max_tokens);
      if (!fits) {
        batches.emplace_back();
        tokens = 0;
      }
      if (member == 0 || !fits) {
        batches.back().push_back({&group, member, member});
        tokens += prompt;
      }
      ++batches.back().back().end;
      tokens += rows_added_by(group, member, batches.back().back().first);
    }
  }
  return batches;
}

int64_t loss_tokens_of(std::span<const comm::Group> groups) {
  int64_t tokens = 0;
  for (const comm::Group& group : groups) {
    for (const comm::Completion& completion : group.completions) tokens += completion.loss_tokens();
  }
  return tokens;
}

std::vector<comm::Share> share_minibatch(std::span<const comm::Group> groups,
                                         const Options& options) {
  std::vector<Work> all = work_of(groups, options);
  // A binary search finds the fewest tokens for each rank with which the ranks suffice.
  int64_t too_few = 0;
  for (int64_t step = int64_t{1} << 40; step > 0; step /= 2) {
    if (fill_ranks(all, too_few + step) > options.ranks) too_few += step;
  }
  fill_ranks(all, too_few + 1);

  std::vector<comm::Share> shares(options.ranks);
  const comm::Group* previous = nullptr;
  for (const auto& [group, member, rank] : all) {
    std::vector<comm::Group>& share = shares.at(rank).groups;
    if (std::exchange(previous, group) != group || share.empty())
      share.push_back({.prompt = group->prompt, .weight = group->weight});
    share.back().completions.push_back(group->completions[member]);
    share.back().advantages.push_back(group->advantages[member]);
  }

  int64_t passes = 0;
  for (const comm::Share& share : shares) {
    passes =
        std::max(passes, std::ssize(plan_micro_batches(share.groups, options.tokens_per_pass())));
  }
  const int64_t loss_tokens = loss_tokens_of(groups);
  int64_t first_token = 0;
  for (comm::Share& share : shares) {
    share.passes = passes;
    share.loss_tokens = loss_tokens;
    share.first_token = std::exchange(first_token, first_token + loss_tokens_of(share.groups));
  }
  return shares;
}

/// Makes a mean over all tokens the mean of each generation batch's own mean.
void weigh_generation_batches(std::span<comm::Group> groups, int64_t count, int64_t all_tokens) {
  const size_t size = groups.size() / count;
  for (size_t first = 0; first < groups.size(); first += size) {
    const int64_t tokens = loss_tokens_of(groups.subspan(first, size));
    for (comm::Group& group : groups.subspan(first, size)) {
      group.weight = static_cast<double>(all_tokens) /
                     static_cast<double>(count * std::max<int64_t>(1, tokens));
    }
  }
}

/// A last token is no input, as it predicts nothing. But it counts in the routers' balance.
void make_last_token_an_input(comm::Completion& completion) {
  if (completion.ids.empty()) return;
  completion.ids.push_back(0);
  completion.mask.push_back(false);
}

}  // namespace

Shares split_batch(std::vector<comm::Group> groups, const Options& options,
                   int64_t max_completion_length) {
  const GrpoOptions& grpo = options.grpo;
  const Objective objective(options);
  int64_t completions = 0;
  for (comm::Group& group : groups) {
    for (comm::Completion& completion : group.completions) {
      if (grpo.mask_truncated_completions && !completion.stopped)
        completion.mask.assign(completion.mask.size(), false);
      if (objective.balances_experts()) make_last_token_an_input(completion);
      ++completions;
    }
  }
  Shares shares{.loss_tokens = loss_tokens_of(groups)};

  using enum Average;
  const Average average = objective.average();
  const bool is_over_tokens = average == kTokens || average == kUpdateTokens;
  if (is_over_tokens && grpo.generation_batches > 1)
    weigh_generation_batches(groups, grpo.generation_batches, shares.loss_tokens);
  const auto weight_among = [&](int64_t count) {
    return static_cast<double>(grpo.minibatches) / static_cast<double>(std::max<int64_t>(1, count));
  };
  for (int64_t index = 0; index < grpo.minibatches; ++index) {
    const auto border = [&](int64_t at) {
      return groups.begin() + (std::ssize(groups) * at / grpo.minibatches);
    };
    auto& requests = shares.minibatches.emplace_back(
        share_minibatch(split_by_prompt({border(index), border(index + 1)}), options));
    for (comm::Share& request : requests) {
      request.token_weight =
          weight_among(average == kTokens         ? shares.loss_tokens
                       : average == kUpdateTokens ? grpo.minibatches * request.loss_tokens
                       : average == kFixedLength  ? completions * max_completion_length
                                                  : completions);
      request.completion_weight = weight_among(completions);
      request.minibatch = index;
      request.is_supervised = options.is_supervised;
    }
  }
  return shares;
}

std::vector<MicroBatch> pack(std::span<const comm::Group> groups, int64_t max_tokens) {
  std::vector<MicroBatch> batches;
  for (const std::vector<Slice>& slices : plan_micro_batches(groups, max_tokens)) {
    MicroBatch& batch = batches.emplace_back();
    for (const auto& [group, first, end] : slices) {
      const comm::TokenIds& ids = group->prompt.ids;
      const bool is_held =
          end - first < group->completions.size() && !is_short(group->prompt, max_tokens);
      if (is_held) {
        if (first == 0) batch.prompt_to_hold.assign(ids.begin(), ids.end() - 1);
        batch.keeps_prompt = end < group->completions.size();
      }
      GroupPacker packer(batch, *group, group - groups.data(), is_held);
      for (size_t member = first; member < end; ++member) packer.add(member);
    }
  }
  return batches;
}

void begin_with_largest(std::vector<MicroBatch>& batches) {
  const auto tokens_of = [](const MicroBatch& batch) {
    return batch.prompt_to_hold.size() + batch.ids.size();
  };
  auto largest = batches.begin();
  for (auto batch = largest; batch != batches.end(); ++batch) {
    if (tokens_of(*batch) > tokens_of(*largest) && !std::prev(batch)->keeps_prompt) largest = batch;
  }
  std::ranges::rotate(batches, largest);
}

}  // namespace cohort::learner
