#include "rollout/scheduler.h"

#include <algorithm>
#include <utility>

namespace cohort::rollout {
namespace {

// These bound a pass's activations and logits. Larger passes are no faster.
constexpr size_t kMaxRunning = 256;
constexpr size_t kMaxPromptTokens = 2048;  // a longer prompt gets a pass without other prompts

}  // namespace

Scheduler::Scheduler(const Options& options, comm::TokenIds eos_ids)
    : options_(options),
      max_length_(static_cast<int32_t>(options.max_completion_length)),
      eos_ids_(std::move(eos_ids)) {}

Scheduler::Demand Scheduler::demand() const {
  Demand demand;
  // A prompt stays until its last member ends, so each running sequence may hold one.
  int64_t members = 0;
  size_t groups = 0;
  const auto count = [&](const comm::Prompt& prompt) {
    members += options_.num_generations_for(prompt);
    if (++groups <= kMaxRunning) demand.wanted += std::ssize(prompt.ids);
    demand.needed = std::max<int64_t>(demand.needed, std::ssize(prompt.ids) + max_length_);
  };
  for (const auto& [index, open] : groups_) count(open.group.prompt);
  std::ranges::for_each(prompts_, count);
  demand.wanted += std::min<int64_t>(members, kMaxRunning) * max_length_;
  demand.wanted = std::max(demand.wanted, demand.needed);
  return demand;
}

std::deque<Plan> Scheduler::plan_refill() const {
  std::deque<Plan> plans;
  const auto add = [&](std::span<const int32_t> ids, policy::Span prefix, int32_t first_slot) {
    if (ids.empty()) return;
    if (plans.empty() || plans.back().ids.size() + ids.size() > kMaxPromptTokens)
      plans.emplace_back();
    Plan& plan = plans.back();
    const policy::Span rows{static_cast<int32_t>(plan.ids.size()),
                            static_cast<int32_t>(ids.size())};
    plan.ids.insert(plan.ids.end(), ids.begin(), ids.end());
    plan.segments.push_back({rows, prefix, {first_slot, rows.length}});
  };
  for (const auto& [index, open] : groups_) add(open.group.prompt.ids, {}, open.prompt_slots.begin);
  for (const Sequence& sequence : running_) {
    const OpenGroup& open = groups_.at(sequence.group);
    const std::span ids(open.group.completions[sequence.member].ids);
    // The last token has no keys yet: it is the input of the next decoding pass.
    add(ids.first(ids.size() - 1), open.prompt_slots, sequence.slots.begin);
  }
  return plans;
}

Plan Scheduler::plan() {
  Plan plan;
  admit_members();
  plan_decoding(plan);
  plan_prompts(plan);
  return plan;
}

void Scheduler::admit_members() {
  while (!waiting_.empty() && running_.size() < kMaxRunning) {
    const auto slots = pool_.allocate(max_length_);
    if (!slots) return;
    running_.push_back({waiting_.front().group, waiting_.front().member, *slots});
    waiting_.pop_front();
  }
}

void Scheduler::plan_decoding(Plan& plan) const {
  for (const Sequence& sequence : running_) {
    const OpenGroup& open = groups_.at(sequence.group);
    const comm::TokenIds& ids = open.group.completions[sequence.member].ids;
    const auto length = static_cast<int32_t>(ids.size());
    const auto row = static_cast<int32_t>(plan.ids.size());
    plan.ids.push_back(ids.back());
    plan.segments.push_back({{row, 1}, open.prompt_slots, {sequence.slots.begin, length}});
    plan.outputs.push_back(row);
    plan.next_tokens.push_back({row, {sequence.group, sequence.member, length}});
  }
}

void Scheduler::plan_prompts(Plan& plan) {
  size_t tokens = 0;
  while (!prompts_.empty() && waiting_.empty() && running_.size() < kMaxRunning) {
    const comm::Prompt& prompt = prompts_.front();
    const auto length = static_cast<int32_t>(prompt.ids.size());
    tokens += length;
    if (tokens > kMaxPromptTokens && std::cmp_greater(tokens, length)) return;
    // Reserve room for the first member too, or prompts could fill the cache and none decode.
    const auto slots = pool_.allocate(length + max_length_);
    if (!slots) return;
    const policy::Span prompt_slots{slots->begin, length};
    const auto row = static_cast<int32_t>(plan.ids.size());
    const auto output = static_cast<int32_t>(plan.outputs.size());
    plan.ids.insert(plan.ids.end(), prompt.ids.begin(), prompt.ids.end());
    plan.segments.push_back({{row, length}, {}, prompt_slots});
    plan.outputs.push_back(row + length - 1);
    running_.push_back({prompt.group, 0, {prompt_slots.end(), max_length_}});
    const int32_t members = options_.num_generations_for(prompt);
    for (int32_t member = 0; member < members; ++member) {
      plan.next_tokens.push_back({output, {prompt.group, member, 0}});
      if (member > 0) waiting_.push_back({prompt.group, member});
    }
    groups_[prompt.group] = {
        {prompt, std::vector<comm::Completion>(members)}, prompt_slots, members};
    prompts_.pop_front();
    admit_members();
  }
}

bool Scheduler::finished(const comm::Completion& completion) const {
  return completion.stopped || std::ssize(completion.ids) == max_length_;
}

std::vector<comm::Group> Scheduler::record(const Plan& plan, std::span<const Token> tokens) {
  std::vector<int64_t> ended;
  for (size_t i = 0; i < tokens.size(); ++i) {
    const TokenPlace& place = plan.next_tokens[i].place;
    OpenGroup& open = groups_.at(place.group);
    comm::Completion& completion = open.group.completions[place.member];
    completion.ids.push_back(tokens[i].id);
    completion.logprobs.push_back(tokens[i].logprob);
    completion.versions.push_back(tokens[i].version);
    completion.mask.push_back(true);
    completion.entropy += tokens[i].entropy;
    completion.stopped = std::ranges::count(eos_ids_, tokens[i].id) > 0;
    if (finished(completion) && --open.unfinished == 0) ended.push_back(place.group);
  }

  const auto is_over = [&](const Sequence& sequence) {
    return finished(groups_.at(sequence.group).group.completions[sequence.member]);
  };
  for (const Sequence& sequence : running_) {
    if (is_over(sequence)) pool_.free(sequence.slots);
  }
  std::erase_if(running_, is_over);
  std::erase_if(waiting_, is_over);

  std::vector<comm::Group> groups;
  for (const int64_t index : ended) {
    OpenGroup open = std::move(groups_.extract(index).mapped());
    pool_.free(open.prompt_slots);
    groups.push_back(std::move(open.group));
  }
  return groups;
}

}  // namespace cohort::rollout
