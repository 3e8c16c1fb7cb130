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
  // A worker that a user adds may have any hardware.
  samplers_.try_emplace(
      name, Sampler{.throughput = comm::is_joiner(name) ? Throughput::on_trial() : Throughput()});
}

void Dispatcher::lose(const std::string& name) {
  auto lost = samplers_.extract(name);
  if (!lost) return;
  Sampler& sampler = lost.mapped();
  for (const int64_t group : std::views::keys(sampler.jobs)) sampler_of_.erase(group);
  waiting_.merge(sampler.jobs);
  total_capacity_ -= sampler.capacity;
  rely_on(sampler, 0);
  available_.erase({sampler.finish_time, name});
}

void Dispatcher::publish(int64_t version, double now) {
  version_ = version;
  update_speeds(now);
  for (const std::string& name : std::views::keys(samplers_)) update_availability(name);
}

void Dispatcher::update_speeds(double now) {
  double usual_seconds = 0;
  for (const Sampler& sampler : std::views::values(samplers_)) {
    if (!sampler.throughput.allowance())
      usual_seconds = std::max(usual_seconds, sampler.throughput.step_seconds());
  }
  std::vector<double> rates;
  for (Sampler& sampler : std::views::values(samplers_)) {
    sampler.throughput.end_step(now, usual_seconds, options_.prompts_per_step);
    if (const auto rate = sampler.throughput.tokens_per_second()) rates.push_back(*rate);
  }
  std::ranges::sort(rates);
  // Equal devices differ by the lengths that they happen to get, so small differences are ignored.
  constexpr double kNoise = 4.0 / 3;
  for (Sampler& sampler : std::views::values(samplers_)) {
    const auto rate = sampler.throughput.tokens_per_second();
    const double ratio = rate ? *rate / rates[rates.size() / 2] : 1;
    sampler.speed = ratio > kNoise || ratio < 1 / kNoise ? ratio : 1;
  }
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

void Dispatcher::rely_on(Sampler& sampler, double speed) {
  reliable_samplers_ += (speed > 0 ? 1 : 0) - (sampler.reliable_speed > 0 ? 1 : 0);
  reliable_speed_ += speed - std::exchange(sampler.reliable_speed, speed);
}

void Dispatcher::update_availability(const std::string& name) {
  Sampler& sampler = samplers_.at(name);
  const std::optional<int64_t> allowance = sampler.throughput.allowance();
  rely_on(sampler, sampler.version < 0 || allowance ? 0 : sampler.speed);

  available_.erase({sampler.finish_time, name});
  const int64_t groups = std::ssize(sampler.jobs);
  sampler.finish_time = static_cast<double>(groups + 1) / sampler.speed;
  const bool has_room = groups == 0 || (sampler.sequences < sampler.capacity &&
                                        groups < allowance.value_or(INT64_MAX));
  if (has_room && sampler.version == version_) available_.emplace(sampler.finish_time, name);
}

void Dispatcher::add(const std::vector<comm::Prompt>& prompts) {
  for (const comm::Prompt& prompt : prompts) waiting_[prompt.group] = {prompt};
}

void Dispatcher::add(const comm::SampleTurn& request) {
  const int64_t group = request.prompt.group;
  const auto name = sampler_of_.find(group);
  const bool waits = name == sampler_of_.end();
  auto& jobs = waits ? waiting_ : samplers_.at(name->second).jobs;
  Job& job = jobs.try_emplace(group, Job{request.prompt, /*is_played=*/true}).first->second;
  job.turns[request.sequence] = request;
  if (!waits) outbox_.push_back({name->second, request});
}

int64_t Dispatcher::eval_window() const {
  // Rows leave in order, so many may wait behind the one with the longest completion.
  constexpr int64_t kFills = 4;
  return kFills *
         std::max({int64_t{1}, std::ssize(samplers_), total_capacity_ / options_.eval_generations});
}

// If all reliable samplers had room, none would get work that ends later than this: the time in
// which they together sample the unfinished groups, and nearly one more each. At equal speeds it
// allows each an equal share, rounded up.
double Dispatcher::latest_finish_time() const {
  if (!is_busy() || reliable_samplers_ == 0) return INFINITY;
  int64_t groups = std::ssize(sampler_of_) + std::ssize(waiting_);
  // At staleness 2 or more, workers start on the next batch while the longest completions of this
  // one finish. Starting on further ones would only delay the oldest.
  if (!comm::is_eval(waiting_.begin()->second.prompt.group))
    groups = std::min(groups, options_.prompts_per_step * (options_.max_staleness >= 2 ? 2 : 1));
  return (static_cast<double>(groups + reliable_samplers_) - 0.5) / reliable_speed_;
}

void Dispatcher::hand_out(double now) {
  std::unordered_map<std::string, size_t> requests;  // indices into the outbox
  while (!waiting_.empty() && !available_.empty()) {
    const auto [finish_time, name] = *available_.begin();
    if (finish_time > latest_finish_time()) return;

    Sampler& sampler = samplers_.at(name);
    Job& job = sampler.jobs.insert(waiting_.extract(waiting_.begin())).position->second;
    job.version = version_;
    if (job.is_played) {
      for (const auto& turn : std::views::values(job.turns)) outbox_.push_back({name, turn});
    } else if (!job.prompt.images.empty()) {  // together they might be too large for a message
      outbox_.push_back({name, comm::Sample{version_, {job.prompt}}});
    } else {
      const auto [request, is_new] = requests.try_emplace(name, outbox_.size());
      if (is_new) outbox_.push_back({name, comm::Sample{version_}});
      std::get<comm::Sample>(outbox_[request->second].message).prompts.push_back(job.prompt);
    }
    sampler.throughput.begin_group(now);
    sampler.sequences += options_.num_generations_for(job.prompt);
    sampler_of_[job.prompt.group] = name;
    update_availability(name);
  }
}

bool Dispatcher::is_valid(const comm::Completion& completion, int64_t oldest_version) const {
  const auto& [ids, logprobs, versions, mask, entropy, stopped, prompt, part, experts,
               prompt_experts, token_advantages, images] = completion;
  return prompt.empty() && part == 0 && token_advantages.empty() && images.empty() &&
         !ids.empty() && std::ssize(ids) <= options_.max_completion_length &&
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
  if (job == sampler.jobs.end() || job->second.is_played ||
      std::ssize(group.completions) != options_.num_generations_for(group.prompt) ||
      !std::ranges::all_of(group.completions, fits)) {
    return false;
  }
  finish(name, group.prompt.group, group.completions, now);
  return true;
}

bool Dispatcher::take_back(const std::string& name, const comm::TurnSampled& sampled) {
  const auto owner = sampler_of_.find(sampled.group);
  if (owner == sampler_of_.end() || owner->second != name) return false;
  Job& job = samplers_.at(name).jobs.at(sampled.group);
  const auto request = job.turns.find(sampled.sequence);
  if (request == job.turns.end() ||
      (!sampled.turn.ids.empty() && !is_valid(sampled.turn, job.version)) ||
      std::ssize(sampled.turn.ids) > request->second.options.max_tokens.value_or(INT64_MAX)) {
    return false;
  }
  job.turns.erase(request);
  return true;
}

void Dispatcher::end(const comm::Played& played, double now) {
  waiting_.erase(played.group);
  if (!sampler_of_.contains(played.group)) return;
  const std::string name = sampler_of_.at(played.group);
  outbox_.push_back({name, comm::Forget{played.group}});
  finish(name, played.group, played.completions, now);
}

void Dispatcher::finish(const std::string& name, int64_t group,
                        std::span<const comm::Completion> completions, double now) {
  Sampler& sampler = samplers_.at(name);
  const comm::Prompt prompt = std::move(sampler.jobs.extract(group).mapped().prompt);
  // A prompt's token is cheaper than a sampled one.
  double tokens = static_cast<double>(prompt.ids.size()) / 2;
  for (const comm::Completion& completion : completions)
    tokens += static_cast<double>(completion.ids.size());
  sampler.throughput.end_group(tokens, now);
  sampler.sequences -= options_.num_generations_for(prompt);
  sampler_of_.erase(group);
  update_availability(name);
}

bool Dispatcher::owes_turn(int64_t group) const {
  const auto name = sampler_of_.find(group);
  return name != sampler_of_.end() && !samplers_.at(name->second).jobs.at(group).turns.empty();
}

std::vector<std::string> Dispatcher::busy_samplers() const {
  const auto is_owed = [](const Job& job) { return !job.is_played || !job.turns.empty(); };
  std::vector<std::string> names;
  for (const auto& [name, sampler] : samplers_) {
    if (std::ranges::any_of(std::views::values(sampler.jobs), is_owed)) names.push_back(name);
  }
  return names;
}

}  // namespace cohort::run
