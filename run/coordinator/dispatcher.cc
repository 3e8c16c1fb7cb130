#include "run/coordinator/dispatcher.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace cohort::run {

Dispatcher::Dispatcher(const rollout::Options& options, int64_t vocab_size,
                       std::vector<comm::Envelope>& outbox)
    : options_(options), vocab_size_(vocab_size), outbox_(outbox) {}

void Dispatcher::lose(const std::string& name) {
  auto lost = samplers_.extract(name);
  if (!lost) return;
  for (auto& [group, job] : lost.mapped().jobs) waiting_[group] = std::move(job.prompt);
  handed_out_ -= std::ssize(lost.mapped().jobs);
}

void Dispatcher::publish(int64_t version) { version_ = version; }

void Dispatcher::confirm(const std::string& name) {
  samplers_.at(name).version = version_;
  queue(name);
}

void Dispatcher::queue(const std::string& name) {
  if (!std::exchange(samplers_.at(name).is_queued, true)) queue_.push_back(name);
}

void Dispatcher::add(const std::vector<comm::Prompt>& prompts) {
  for (const comm::Prompt& prompt : prompts) waiting_[prompt.group] = prompt;
}

int64_t Dispatcher::eval_share() const {
  constexpr int64_t kEvalSequences = 128;  // enough to fill a pass
  return std::max<int64_t>(1, kEvalSequences / options_.eval_generations);
}

int64_t Dispatcher::eval_window() const {
  // Rows leave in order, so many may wait behind the one with the longest completion.
  constexpr int64_t kShares = 8;
  return kShares * eval_share() * std::max<int64_t>(1, std::ssize(samplers_));
}

int64_t Dispatcher::fair_share(const comm::Prompt& next) const {
  if (next.is_eval()) return eval_share();
  // At staleness 2 or more, workers start on the next batch while the longest completions of this
  // one finish.
  const int64_t groups = options_.prompts_per_step * (options_.max_staleness >= 2 ? 2 : 1);
  return (groups + std::ssize(samplers_) - 1) / std::ssize(samplers_);
}

void Dispatcher::hand_out() {
  std::unordered_map<std::string, size_t> requests;  // indices into the outbox
  while (!waiting_.empty() && !queue_.empty()) {
    const std::string name = std::move(queue_.front());
    queue_.pop_front();
    const auto found = samplers_.find(name);
    if (found == samplers_.end()) continue;
    Sampler& sampler = found->second;
    sampler.is_queued = false;
    if (sampler.version != version_ ||
        std::ssize(sampler.jobs) >= fair_share(waiting_.begin()->second))
      continue;

    const comm::Prompt prompt = std::move(waiting_.extract(waiting_.begin()).mapped());
    const auto [request, is_new] = requests.try_emplace(name, outbox_.size());
    if (is_new) outbox_.push_back({name, comm::Sample{version_}});
    std::get<comm::Sample>(outbox_[request->second].message).prompts.push_back(prompt);
    sampler.jobs[prompt.group] = {prompt, version_};
    ++handed_out_;
    queue(name);
  }
}

bool Dispatcher::is_valid(const comm::Completion& completion, int64_t oldest_version) const {
  const auto& [ids, logprobs, versions, mask, entropy, stopped] = completion;
  return !ids.empty() && std::ssize(ids) <= options_.max_completion_length &&
         logprobs.size() == ids.size() && versions.size() == ids.size() &&
         mask.size() == ids.size() && std::isfinite(entropy) && std::ranges::min(ids) >= 0 &&
         std::ranges::max(ids) < vocab_size_ && std::ranges::min(versions) >= oldest_version &&
         std::ranges::max(versions) <= version_ &&
         std::ranges::all_of(logprobs, [](float logprob) { return std::isfinite(logprob); });
}

bool Dispatcher::take_back(const std::string& name, const comm::Group& group) {
  const auto sampler = samplers_.find(name);
  if (sampler == samplers_.end()) return false;
  auto& jobs = sampler->second.jobs;
  const auto job = jobs.find(group.prompt.group);
  const auto fits = [&](const auto& completion) {
    return is_valid(completion, job->second.version);
  };
  if (job == jobs.end() ||
      std::ssize(group.completions) != options_.num_generations_for(group.prompt) ||
      !std::ranges::all_of(group.completions, fits)) {
    return false;
  }
  jobs.erase(job);
  --handed_out_;
  queue(name);
  return true;
}

std::vector<std::string> Dispatcher::busy_samplers() const {
  std::vector<std::string> names;
  for (const auto& [name, sampler] : samplers_) {
    if (!sampler.jobs.empty()) names.push_back(name);
  }
  return names;
}

}  // namespace cohort::run
