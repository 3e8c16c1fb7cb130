#include "run/evaluator.h"

#include "run/peer_names.h"
#include "run/scores.h"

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

const std::vector<comm::Prompt>& Evaluator::begin(int64_t step) {
  unscored_ = prompts_.size();
  result_ = {step};
  result_.texts.resize(unscored_);
  for (const comm::Prompt& prompt : prompts_) result_.groups.push_back({prompt});
  return prompts_;
}

void Evaluator::fill(int64_t group, std::vector<comm::Completion> completions) {
  comm::Group& filled = result_.groups.at(group - comm::kFirstEvalGroup);
  filled.completions = std::move(completions);
  outbox_.push_back({kTextWorker, score_request(result_.step + 1, filled)});
  ++scoring_;
}

bool Evaluator::on(const comm::Scored& scored) {
  const size_t index = scored.group - comm::kFirstEvalGroup;
  if (index >= result_.groups.size() || !result_.texts[index].rewards.empty()) return false;
  auto text = read_scores(scored, result_.groups[index].completions.size(), config_.rewards);
  if (!text) return false;
  result_.texts[index] = std::move(*text);
  --unscored_;
  --scoring_;
  return true;
}

}  // namespace cohort::run
