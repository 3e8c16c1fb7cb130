#include "run/coordinator/evaluator.h"

#include "comm/protocol/peer_names.h"
#include "run/coordinator/scores.h"

namespace cohort::run {

Evaluator::Evaluator(const Config& config, std::vector<comm::Prompt> prompts,
                     std::vector<comm::Envelope>& outbox)
    : config_(config), prompts_(std::move(prompts)), outbox_(outbox) {
  for (int64_t i = 0; i < std::ssize(prompts_); ++i) prompts_[i].group = comm::kFirstEvalGroup + i;
}

bool Evaluator::is_due(int64_t step) const {
  const int64_t every = config_.eval.every;
  return !prompts_.empty() &&
         (step == 0 || step == config_.steps || (every > 0 && step % every == 0));
}

void Evaluator::begin(int64_t step) { result_ = {step}; }

std::vector<comm::Prompt> Evaluator::release(int64_t window) {
  std::vector<comm::Prompt> released;
  for (size_t next = result_.scored_groups.size() + held_.size();
       next < prompts_.size() && std::ssize(held_) < window; ++next) {
    released.push_back(prompts_[next]);
    held_[prompts_[next].group] = {result_.step, {prompts_[next]}};
  }
  return released;
}

void Evaluator::fill(int64_t group, std::vector<comm::Completion> completions) {
  comm::Group& filled = held_.at(group).group;
  filled.completions = std::move(completions);
  outbox_.push_back({comm::kTextWorker, score_request(result_.step + 1, filled)});
  ++scoring_;
}

bool Evaluator::on(const comm::Scored& scored) {
  const auto row = held_.find(scored.group);
  if (row == held_.end() || !row->second.scored_group.rewards.empty()) return false;
  auto scored_group = read_scores(scored, row->second.group, config_);
  if (!scored_group) return false;
  row->second.scored_group = std::move(*scored_group);
  --scoring_;
  return true;
}

std::vector<comm::Prompt> Evaluator::ask_again() {
  scoring_ = 0;
  std::vector<comm::Prompt> unplayed;
  for (auto& [group, row] : held_) {
    if (row.group.completions.empty() || !row.scored_group.rewards.empty()) continue;
    std::vector<comm::Completion> completions = std::exchange(row.group.completions, {});
    if (config_.episodes.is_on()) {
      unplayed.push_back(row.group.prompt);
    } else {
      fill(group, std::move(completions));
    }
  }
  return unplayed;
}

std::vector<EvaluatedRow> Evaluator::take_rows() {
  std::vector<EvaluatedRow> rows;
  while (!held_.empty() && !held_.begin()->second.scored_group.rewards.empty()) {
    const auto& [step, group, scored_group] =
        rows.emplace_back(std::move(held_.extract(held_.begin()).mapped()));
    result_.completions.add(group);
    comm::Scored scores{.data_source = scored_group.scored.data_source,
                        .rewards = scored_group.scored.rewards,
                        .faults = scored_group.scored.faults,
                        .metrics = scored_group.scored.metrics};
    for (comm::Transcript transcript : scored_group.scored.transcripts) {
      transcript.prompt = transcript.completion = transcript.messages = {};
      scores.transcripts.push_back(transcript);  // a copy, which does not keep the texts' memory
    }
    result_.scored_groups.push_back({scores, scored_group.rewards, scored_group.failures});
  }
  return rows;
}

}  // namespace cohort::run
