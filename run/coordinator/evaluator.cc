#include "run/coordinator/evaluator.h"

#include <algorithm>

#include "comm/protocol/peer_names.h"
#include "run/coordinator/scores.h"

namespace cohort::run {

Evaluator::Evaluator(const RunPlan& plan, std::vector<comm::Prompt> prompts,
                     std::vector<comm::Envelope>& outbox)
    : plan_(plan),
      is_scheduled_(!prompts.empty() && !plan.evaluates_on_command()),
      outbox_(outbox) {
  set_prompts(std::move(prompts));
}

void Evaluator::set_prompts(std::vector<comm::Prompt> prompts) {
  prompts_ = std::move(prompts);
  has_images_ =
      std::ranges::any_of(prompts_, [](const auto& each) { return !each.images.empty(); });
  for (int64_t i = 0; i < std::ssize(prompts_); ++i) prompts_[i].group = comm::kFirstEvalGroup + i;
}

bool Evaluator::is_due(int64_t step) const {
  const int64_t every = plan_.eval.every;
  return is_scheduled_ && (step == 0 || step == plan_.steps || (every > 0 && step % every == 0));
}

void Evaluator::begin(int64_t step, bool is_commanded) {
  result_ = {step};
  if (plan_.caller.leads) outbox_.push_back({comm::kTextWorker, fetching_.emplace(is_commanded)});
}

bool Evaluator::on(const comm::EvalPromptsFetched& fetched) {
  if (!std::exchange(fetching_, {}) || fetched.prompts.empty()) return false;
  set_prompts(fetched.prompts);
  return true;
}

std::vector<comm::Prompt> Evaluator::release(int64_t window) {
  std::vector<comm::Prompt> released;
  if (fetching_) return released;
  if (plan_.episodes.environment) {  // whose servers are sized for a batch
    const rollout::Options& rollout = plan_.rollout;
    window = std::min(
        window, rollout.prompts_per_step * rollout.num_generations / rollout.eval_generations);
  }
  constexpr int64_t kRowsWithImages = 32;  // or a batch's: their features take memory
  if (has_images_)
    window = std::min(window, std::max(kRowsWithImages, plan_.rollout.prompts_per_step));
  window = std::max(window, plan_.caller.eval_prompts_per_call);
  for (size_t next = result_.scored_groups.size() + held_.size();
       next < prompts_.size() && std::ssize(held_) < window; ++next) {
    released.push_back(prompts_[next]);
    held_[prompts_[next].group] = {result_.step, {prompts_[next]}};
  }
  released_.add(released);
  return released_.take();
}

void Evaluator::fill(int64_t group, std::vector<comm::Completion> completions) {
  held_.at(group).group.completions = std::move(completions);
  const int64_t size = plan_.caller.eval_prompts_per_call;
  const int64_t first = (group - comm::kFirstEvalGroup) / size * size;
  std::vector<const comm::Group*> call;
  for (int64_t index = std::max(first, std::ssize(result_.scored_groups));
       index < std::min(first + size, std::ssize(prompts_)); ++index) {
    const auto row = held_.find(prompts_[index].group);
    if (row == held_.end()) return;  // it is not released yet
    if (row->second.scored_group.rewards.empty()) call.push_back(&row->second.group);
  }
  scoring_ += request_scores(result_.step + 1, call, outbox_);
}

bool Evaluator::on(const comm::Scored& scored) {
  const auto row = held_.find(scored.group);
  if (row == held_.end() || !row->second.scored_group.rewards.empty()) return false;
  auto scored_group = read_scores(scored, row->second.group, plan_);
  if (!scored_group) return false;
  row->second.scored_group = std::move(*scored_group);
  --scoring_;
  return true;
}

std::vector<comm::Group> Evaluator::ask_again() {
  if (fetching_) outbox_.push_back({comm::kTextWorker, *fetching_});
  released_.ask_again();
  scoring_ = 0;
  std::vector<comm::Group> unscored;
  for (auto& [group, row] : held_) {
    if (row.group.completions.empty() || !row.scored_group.rewards.empty()) continue;
    unscored.push_back({row.group.prompt, std::exchange(row.group.completions, {})});
  }
  return unscored;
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
