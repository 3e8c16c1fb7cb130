#include "rollout/scheduler.h"

#include <fmt/format.h>
#include <algorithm>
#include <cmath>
#include <optional>
#include <ranges>
#include <set>
#include <stdexcept>
#include <utility>

#include "base/checksum.h"

namespace cohort::rollout {
namespace {

/// Adds the segments in the state pool for `rows`, which are the last that `allocation` has. A
/// prompt's last token takes it from its first page to its second, from which its members begin.
void plan_states(policy::Span rows, const Allocation& prefix, const Allocation& allocation,
                 bool ends_prompt, Plan& plan) {
  const auto second_page = [](const Allocation& prompt, int32_t length) {
    return policy::Span{prompt.computed(kStatePool).begin + policy::kPageSlots, length};
  };
  policy::Span own = allocation.computed(kStatePool);
  if (ends_prompt) {
    --rows.length;
    --own.length;
  }
  if (rows.length > 0)
    plan.recurrent_segments.push_back({rows, second_page(prefix, prefix.filled), own});
  if (ends_prompt)
    plan.recurrent_segments.push_back({{rows.end(), 1}, own, second_page(allocation, 1)});
}

}  // namespace

/// The sequences that keep their slots in one pass, with their prompts.
class Scheduler::Claims {
 public:
  explicit Claims(const Limits& limits) : limits_(limits) {}

  [[nodiscard]] std::span<const CacheLayout::Claim> all() const { return claims_; }
  [[nodiscard]] bool has_prompt_of(const Group& group) const { return groups_.contains(&group); }

  /// A claim for `needed` tokens, with slots for `wanted` if it has to move. The windowed pool
  /// needs only those that the next pass can see or compute.
  [[nodiscard]] CacheLayout::Claim claim(Allocation& allocation, int64_t needed, int64_t wanted,
                                         int64_t states = 1) const {
    CacheLayout::Claim result{&allocation};
    result.ranges[kFullPool] = {0, needed, wanted};
    if (limits_.shape.state_cost > 0)
      result.ranges[kStatePool] = {0, states * policy::kPageSlots, states * policy::kPageSlots};
    if (limits_.shape.window == 0) return result;
    const int64_t end = std::min(needed, allocation.filled + 1 + limits_.prefill_tokens);
    result.ranges[kWindowedPool] = {limits_.shape.first_seen(allocation.filled), end,
                                    std::min(wanted, whole_pages(end + limits_.headroom))};
    return result;
  }

  /// Adds a group's prompt and perhaps a sequence's claim, unless all would then cost over `limit`.
  bool add(Group& group, const std::optional<CacheLayout::Claim>& sequence, int64_t limit) {
    std::vector<CacheLayout::Claim> added = claims_of(group, sequence);
    const ByPool<int64_t> slots = slots_with(added);
    if (limits_.shape.cost(slots) > static_cast<double>(limit)) return false;
    groups_.insert(&group);
    claims_.insert(claims_.end(), added.begin(), added.end());
    slots_ = slots;
    return true;
  }

  /// Adds the first sequence, which gives up its headroom if it must, but is never refused.
  void add_first(Group& group, const CacheLayout::Claim& sequence) {
    const int64_t needed = sequence.ranges[kFullPool].needed;
    const CacheLayout::Claim least = claim(*sequence.allocation, needed, whole_pages(needed));
    if (add(group, sequence, limits_.slots) || add(group, least, limits_.slots)) return;
    throw std::runtime_error(fmt::format(
        "The KV cache has room for {} tokens, but one sequence needs {:.0f}. Raise "
        "rollout.memory_fraction, or give the run more memory. A run that has a "
        "checkpoint cannot lower data.max_prompt_tokens or "
        "rollout.max_completion_length, but a new one can start from its export.",
        limits_.slots, std::ceil(limits_.shape.cost(slots_with(claims_of(group, least))))));
  }

 private:
  [[nodiscard]] std::vector<CacheLayout::Claim> claims_of(
      Group& group, const std::optional<CacheLayout::Claim>& sequence) const {
    std::vector<CacheLayout::Claim> claims;
    const int64_t prompt = std::ssize(group.prompt);
    if (!has_prompt_of(group))
      claims.push_back(claim(group.allocation, prompt, whole_pages(prompt), kPromptStates));
    if (sequence) claims.push_back(*sequence);
    return claims;
  }

  [[nodiscard]] ByPool<int64_t> slots_with(std::span<const CacheLayout::Claim> added) const {
    ByPool<int64_t> slots = slots_;
    for (const CacheLayout::Claim& each : added) {
      for (const Pool pool : kPools) slots[pool] += each.ranges[pool].slots();
    }
    return slots;
  }

  const Limits& limits_;
  std::vector<CacheLayout::Claim> claims_;
  std::set<const Group*> groups_;
  ByPool<int64_t> slots_{};
};

Scheduler::Scheduler(int64_t max_length, StopRule stop_rule)
    : max_length_(max_length), stop_rule_(std::move(stop_rule)) {}

void Scheduler::set_limits(const Limits& limits) {
  limits_ = limits;
  limits_.slots = std::max(limits.slots, std::lround(limits.shape.cost(layout_.sizes())));
}

/// An allocation that has dropped keys which the token after these would see starts anew.
void Scheduler::keep_at_most(Allocation& allocation, int64_t tokens) const {
  allocation.filled = static_cast<int32_t>(std::min<int64_t>(allocation.filled, tokens));
  if (allocation.places[kWindowedPool].first > limits_.shape.first_seen(allocation.filled))
    allocation.filled = 0;
}

void Scheduler::add(const comm::Prompt& prompt, int32_t member, comm::TokenIds history,
                    comm::TurnOptions options) {
  if (prompt.ids.empty() || std::ssize(history) >= max_length_)
    throw std::invalid_argument("A sequence needs a prompt, and room for one more token.");
  const comm::Images images = comm::images_before(prompt.images, prompt.ids.size());
  GroupKey key{prompt.group, hash_of({reinterpret_cast<const char*>(prompt.ids.data()),
                                      std::span(prompt.ids).size_bytes()})};
  for (const comm::Image& image : images) key.second = hash_of(image.digest, key.second);
  Group& group =
      groups_.try_emplace(key, Group{.prompt = prompt.ids, .images = images}).first->second;
  if (group.prompt != prompt.ids || group.images != images)
    throw std::runtime_error("Two prompts have the same hash.");
  const auto [found, is_new] = group.members.try_emplace(member);
  Sequence& sequence = found->second;
  if (!is_new && sequence.state != State::kPaused)
    throw std::invalid_argument("A member cannot be continued before its turn has ended.");

  const int32_t computed = sequence.allocation.filled;
  const int64_t common = std::ranges::mismatch(history, sequence.ids).in1 - history.begin();
  keep_at_most(sequence.allocation, common);
  sequence.experts.resize(std::min(std::ssize(sequence.experts), common * experts_per_token_));
  // The next token comes from the last id's pass, so that id is computed even if it has its keys.
  if (history.empty()) {
    keep_at_most(group.allocation, std::ssize(group.prompt) - 1);
  } else {
    keep_at_most(sequence.allocation, std::ssize(history) - 1);
  }
  if (limits_.shape.state_cost > 0 && sequence.allocation.filled < computed)
    sequence.allocation.filled = 0;  // a state cannot be taken back
  sequence.ids = std::move(history);
  sequence.images = prompt.images;
  sequence.options = std::move(options);
  sequence.state =
      sequence.allocation.places[kFullPool].slots.length > 0 ? State::kRunning : State::kWaiting;
  ++unfinished_;
}

void Scheduler::forget(int64_t group, std::optional<int32_t> member) {
  for (auto each = groups_.lower_bound({group, 0});
       each != groups_.end() && each->first.first == group;) {
    auto& members = each->second.members;
    std::erase_if(members, [&](const auto& entry) {
      return entry.second.state == State::kPaused && entry.first == member.value_or(entry.first);
    });
    each = members.empty() ? groups_.erase(each) : std::next(each);
  }
}

void Scheduler::invalidate_cache() {
  for (Group& group : std::views::values(groups_)) {
    group.allocation.filled = 0;
    std::erase_if(group.members,
                  [](const auto& member) { return member.second.state == State::kPaused; });
    for (Sequence& sequence : std::views::values(group.members)) sequence.allocation.filled = 0;
  }
  drop_empty_groups();
}

void Scheduler::drop_empty_groups() {
  std::erase_if(groups_, [](const auto& group) { return group.second.members.empty(); });
}

int64_t Scheduler::wanted_slots(int64_t length) const {
  return whole_pages(std::min(max_length_, length + std::max(limits_.headroom, length / 16)));
}

// Waiting and paused sequences leave the last eighth of the cache to the running ones. So one that
// starts is not preempted at once, and a full cache is not packed again for every one that starts.
int64_t Scheduler::watermark() const { return limits_.slots - (limits_.slots / 8); }

int64_t Scheduler::room(int64_t prompt_tokens, int64_t members) const {
  int64_t free_slots = watermark();
  for (const Group& group : std::views::values(groups_)) {
    int64_t wanted = 0;
    for (const Sequence& sequence : std::views::values(group.members)) {
      if (sequence.state != State::kPaused)
        wanted += limits_.cost_of(wanted_slots(std::ssize(sequence.ids)));
    }
    if (wanted > 0)
      free_slots -= limits_.cost_of(whole_pages(std::ssize(group.prompt)), kPromptStates) + wanted;
  }
  const int64_t group_slots = limits_.cost_of(whole_pages(prompt_tokens), kPromptStates) +
                              (members * limits_.cost_of(wanted_slots(0)));
  return std::max<int64_t>(
      0, std::min(limits_.sequences - unfinished_, free_slots * members / group_slots));
}

int64_t Scheduler::longest_after(int64_t prompt_tokens) const {
  // While the prompt is computed, the windowed pool holds a pass's tokens beside the window.
  const int64_t in_pass = whole_pages(std::min(prompt_tokens, limits_.prefill_tokens));
  const int64_t free_slots = limits_.slots -
                             limits_.cost_of(whole_pages(prompt_tokens), kPromptStates) -
                             std::lround(limits_.shape.cost({0, in_pass, 0}));
  int64_t length = max_length_;
  while (length > 0 && limits_.cost_of(whole_pages(length)) > free_slots)
    length -= policy::kPageSlots;
  return length;
}

/// Oldest first, each with its group and its number in that.
auto Scheduler::sequences_that_are(State state) {
  std::vector<std::tuple<Group&, int32_t, Sequence&>> found;
  for (Group& group : std::views::values(groups_)) {
    for (auto& [member, sequence] : group.members) {
      if (sequence.state == state) found.emplace_back(group, member, sequence);
    }
  }
  return found;
}

/// Shares out the cache: first to the running sequences, then the waiting, then the paused, and
/// last to the prompts that only waiting sequences need.
ByPool<PoolChange> Scheduler::allocate() {
  Claims claims(limits_);
  int64_t running = 0;
  const auto try_to_run = [&](Group& group, Sequence& sequence, int64_t limit) {
    const int64_t length = std::ssize(sequence.ids);
    const CacheLayout::Claim claim =
        claims.claim(sequence.allocation, std::max<int64_t>(1, length), wanted_slots(length));
    if (running == 0) {
      claims.add_first(group, claim);
    } else if (!claims.add(group, claim, limit)) {
      sequence.allocation = {};
      sequence.state = State::kWaiting;
      return false;
    }
    sequence.state = State::kRunning;
    ++running;
    return true;
  };
  for (const auto& [group, member, sequence] : sequences_that_are(State::kRunning))
    try_to_run(group, sequence, limits_.slots);
  for (const auto& [group, member, sequence] : sequences_that_are(State::kWaiting)) {
    if (running >= limits_.sequences || !try_to_run(group, sequence, watermark())) break;
  }
  for (const auto& [group, member, sequence] : sequences_that_are(State::kPaused)) {
    const int64_t filled = sequence.allocation.filled;
    if (!claims.add(group, claims.claim(sequence.allocation, filled, whole_pages(filled)),
                    watermark()))
      group.members.erase(member);
  }

  drop_empty_groups();
  for (Group& group : std::views::values(groups_)) {
    if (group.allocation.filled > 0) claims.add(group, {}, watermark());
    if (!claims.has_prompt_of(group)) group.allocation = {};
  }
  return layout_.place(claims.all(), limits_.shape, limits_.slots);
}

Plan Scheduler::plan() {
  Plan plan{.cache_changes = allocate()};
  for (auto& [key, group] : groups_) plan_group(key, group, plan);
  return plan;
}

void Scheduler::plan_group(const GroupKey& key, Group& group, Plan& plan) const {
  const auto runs = [](const auto& member) { return member.second.state == State::kRunning; };
  if (std::ranges::none_of(group.members, runs)) return;
  const auto sample_after_last_row = [&](int32_t member, const Sequence& sequence) {
    const auto row = static_cast<int32_t>(plan.ids.size() - 1);
    if (plan.outputs.empty() || plan.outputs.back() != row) plan.outputs.push_back(row);
    plan.next_tokens.push_back({static_cast<int32_t>(plan.outputs.size() - 1),
                                {key.first, member, static_cast<int32_t>(sequence.ids.size())},
                                key.second,
                                sequence.options.temperature,
                                sequence.options.seed,
                                !sequence.images.empty()});
  };

  if (group.allocation.filled < std::ssize(group.prompt)) {
    if (!plan_ids({key.first, key.second}, group.prompt, {}, group.allocation, plan)) return;
    // A first token needs no slot, so the members that wait get theirs too.
    for (const auto& [member, sequence] : group.members) {
      if (sequence.ids.empty()) sample_after_last_row(member, sequence);
    }
  }
  for (auto& [member, sequence] : group.members | std::views::filter(runs)) {
    if (plan_ids({key.first, key.second, member}, sequence.ids, group.allocation,
                 sequence.allocation, plan))
      sample_after_last_row(member, sequence);
  }
}

/// Adds the ids that lack their keys to the pass, as far as it has room. Returns whether the last
/// id is among them.
bool Scheduler::plan_ids(const Plan::Owner& owner, std::span<const int32_t> ids,
                         const Allocation& prefix, Allocation& allocation, Plan& plan) const {
  if (std::ssize(plan.outputs) >= limits_.sequences) return false;
  // A segment's first token is free, so decoding never waits for a prefill.
  const int64_t prefilled = std::ssize(plan.ids) - std::ssize(plan.segments);
  const int64_t missing = std::ssize(ids) - allocation.filled;
  int64_t count = std::min(missing, 1 + limits_.prefill_tokens - prefilled);
  if (count < missing && limits_.shape.sees_whole_images)
    count = before_cut_image(owner, prefix.filled + allocation.filled, count);
  if (count == 0) return false;

  const policy::Span rows{static_cast<int32_t>(plan.ids.size()), static_cast<int32_t>(count)};
  std::ranges::copy(ids.subspan(allocation.filled, count), std::back_inserter(plan.ids));
  allocation.filled += rows.length;
  plan.segments.push_back({rows, prefix.computed(kFullPool), allocation.computed(kFullPool)});
  plan.windowed_segments.push_back(
      {rows, prefix.computed(kWindowedPool), allocation.computed(kWindowedPool)});
  plan.owners.push_back(owner);
  if (limits_.shape.state_cost > 0)
    plan_states(rows, prefix, allocation, !owner.member && count == missing, plan);
  return count == missing;
}

/// Of `count` ids from the place `first` on, those before any image that goes on past them.
int64_t Scheduler::before_cut_image(const Plan::Owner& owner, int64_t first, int64_t count) const {
  for (const comm::Image& image : sequence_of(owner).images) {
    if (image.length > limits_.prefill_tokens) {
      throw std::runtime_error(
          fmt::format("An image takes {} tokens, but this model's limit is {}.", image.length,
                      limits_.prefill_tokens));
    }
    if (image.first < first + count && first + count < image.end())
      return std::max<int64_t>(0, image.first - first);
  }
  return count;
}

policy::Sequence Scheduler::sequence_of(const Plan::Owner& owner) const {
  const Group& group = groups_.at({owner.group, owner.prompt_hash});
  if (!owner.member) return {group.prompt, {}, group.images};
  const Sequence& member = group.members.at(*owner.member);
  return {group.prompt, member.ids, member.images};
}

void Scheduler::record_experts(const Plan& plan, std::span<const uint8_t> experts) {
  const int64_t width = experts_per_token_ = std::ssize(experts) / std::ssize(plan.ids);
  for (size_t i = 0; i < plan.owners.size(); ++i) {
    const auto& [number, prompt_hash, member] = plan.owners[i];
    const auto& [rows, prefix, own] = plan.segments[i];
    Group& group = groups_.at({number, prompt_hash});
    comm::ExpertIds& known = member ? group.members.at(*member).experts : group.experts;
    const int64_t missing = std::max<int64_t>(0, (own.length * width) - std::ssize(known));
    const auto end = experts.begin() + (rows.end() * width);
    known.insert(known.end(), end - missing, end);
  }
}

std::vector<Turn> Scheduler::record(const Plan& plan, std::span<const Token> tokens) {
  std::vector<Turn> ended;
  for (size_t i = 0; i < tokens.size(); ++i) {
    const TokenPlace& place = plan.next_tokens[i].place;
    Group& group = groups_.at({place.group, plan.next_tokens[i].prompt_hash});
    Sequence& sequence = group.members.at(place.member);
    sequence.ids.push_back(tokens[i].id);
    comm::Completion& turn = sequence.turn;
    turn.ids.push_back(tokens[i].id);
    turn.logprobs.push_back(tokens[i].logprob);
    turn.versions.push_back(tokens[i].version);
    turn.mask.push_back(true);
    turn.entropy += tokens[i].entropy;
    turn.stopped = stop_rule_.stops(turn.ids, sequence.options.stop);
    const bool has_room = std::ssize(sequence.ids) < max_length_ &&
                          std::ssize(turn.ids) < sequence.options.max_tokens.value_or(max_length_);
    if (!turn.stopped && has_room) continue;
    turn.experts = sequence.experts;
    if (turn.ids.size() == sequence.ids.size()) turn.prompt_experts = group.experts;
    ended.push_back({place.group, place.member, std::exchange(turn, {})});
    sequence.state = State::kPaused;
    --unfinished_;
  }
  return ended;
}

}  // namespace cohort::rollout
