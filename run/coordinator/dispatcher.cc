#include "run/coordinator/dispatcher.h"

#include <algorithm>
#include <cmath>
#include <ranges>
#include <utility>

#include "comm/protocol/peer_names.h"

namespace cohort::run {

Dispatcher::Dispatcher(rollout::Options options, int64_t vocab_size,
                       std::vector<comm::Envelope>& outbox)
    : options_(std::move(options)), vocab_size_(vocab_size), outbox_(outbox) {}

void Dispatcher::join(const std::string& name) {
  const auto [found, is_new] = samplers_.try_emplace(name);
  if (!is_new) return;
  found->second.is_on_trial = comm::is_joiner(name);  // it may have any hardware
  total_speed_ += found->second.speed;
}

void Dispatcher::lose(const std::string& name) {
  auto lost = samplers_.extract(name);
  if (!lost) return;
  Sampler& sampler = lost.mapped();
  for (auto& [group, job] : sampler.jobs) waiting_[group] = std::move(job.prompt);
  handed_out_ -= std::ssize(sampler.jobs);
  total_speed_ -= sampler.speed;
  total_capacity_ -= sampler.capacity;
  available_.erase({sampler.finish_time, name});
}

void Dispatcher::publish(int64_t version, double now) {
  version_ = version;
  available_.clear();
  double sum = 0;
  double measured = 0;
  for (Sampler& sampler : std::views::values(samplers_)) {
    if (sampler.throughput.end_step(now)) sampler.is_on_trial = true;
    if (const auto rate = sampler.throughput.tokens_per_second()) {
      sum += *rate;
      ++measured;
    }
  }
  for (Sampler& sampler : std::views::values(samplers_)) {
    const auto rate = sampler.throughput.tokens_per_second();
    sampler.speed = rate ? *rate * measured / sum : 1;
  }
  total_speed_ = static_cast<double>(samplers_.size());
}

void Dispatcher::confirm(const std::string& name) {
  samplers_.at(name).version = version_;
  update_availability(name);
}

bool Dispatcher::set_capacity(const std::string& name, int64_t sequences) {
  const auto found = samplers_.find(name);
  if (found == samplers_.end() || sequences < 0 || sequences > INT32_MAX) return false;
  total_capacity_ += sequences - std::exchange(found->second.capacity, sequences);
  update_availability(name);
  return true;
}

void Dispatcher::update_availability(const std::string& name) {
  Sampler& sampler = samplers_.at(name);
  available_.erase({sampler.finish_time, name});
  sampler.finish_time = static_cast<double>(sampler.jobs.size() + 1) / sampler.speed;
  const bool has_room =
      sampler.jobs.empty() || (sampler.sequences < sampler.capacity && !sampler.is_on_trial);
  if (has_room && sampler.version == version_) available_.emplace(sampler.finish_time, name);
}

void Dispatcher::add(const std::vector<comm::Prompt>& prompts) {
  for (const comm::Prompt& prompt : prompts) waiting_[prompt.group] = prompt;
}

int64_t Dispatcher::eval_window() const {
  // Rows leave in order, so many may wait behind the one with the longest completion.
  constexpr int64_t kFills = 4;
  return kFills *
         std::max({int64_t{1}, std::ssize(samplers_), total_capacity_ / options_.eval_generations});
}

// If all samplers had room, none would get work that ends later than this: the time in which they
// together sample the unfinished groups, and nearly one more each. At equal speeds it allows each
// an equal share, rounded up.
double Dispatcher::latest_finish_time() const {
  int64_t groups = handed_out_ + std::ssize(waiting_);
  // At staleness 2 or more, workers start on the next batch while the longest completions of this
  // one finish. Starting on further ones would only delay those two.
  if (!waiting_.begin()->second.is_eval()) groups = std::min(groups, 2 * options_.prompts_per_step);
  return (static_cast<double>(groups + std::ssize(samplers_)) - 0.5) / total_speed_;
}

void Dispatcher::hand_out(double now) {
  std::unordered_map<std::string, size_t> requests;  // indices into the outbox
  while (!waiting_.empty() && !available_.empty()) {
    const auto [finish_time, name] = *available_.begin();
    if (is_busy() && finish_time > latest_finish_time()) return;

    const comm::Prompt prompt = std::move(waiting_.extract(waiting_.begin()).mapped());
    const auto [request, is_new] = requests.try_emplace(name, outbox_.size());
    if (is_new) outbox_.push_back({name, comm::Sample{version_}});
    std::get<comm::Sample>(outbox_[request->second].message).prompts.push_back(prompt);
    Sampler& sampler = samplers_.at(name);
    sampler.throughput.begin_group(now);
    sampler.jobs[prompt.group] = {prompt, version_};
    sampler.sequences += options_.num_generations_for(prompt);
    ++handed_out_;
    update_availability(name);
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

bool Dispatcher::take_back(const std::string& name, const comm::Group& group, double now) {
  const auto found = samplers_.find(name);
  if (found == samplers_.end()) return false;
  Sampler& sampler = found->second;
  const auto job = sampler.jobs.find(group.prompt.group);
  const auto fits = [&](const auto& completion) {
    return is_valid(completion, job->second.version);
  };
  if (job == sampler.jobs.end() ||
      std::ssize(group.completions) != options_.num_generations_for(group.prompt) ||
      !std::ranges::all_of(group.completions, fits)) {
    return false;
  }
  int64_t tokens = std::ssize(job->second.prompt.ids);
  for (const comm::Completion& completion : group.completions) tokens += std::ssize(completion.ids);
  sampler.throughput.end_group(tokens, now);
  sampler.is_on_trial = false;
  sampler.jobs.erase(job);
  sampler.sequences -= std::ssize(group.completions);
  --handed_out_;
  update_availability(name);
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
