#pragma once

#include <map>
#include <utility>
#include <vector>

#include "comm/protocol/message.h"
#include "run/config/plan.h"
#include "run/config/step.h"
#include "run/coordinator/image_queue.h"

namespace cohort::run {

/// Tracks one evaluation at a time, while its rows are sampled and scored. Its groups are numbered
/// apart from training's, so it uses none of training's random numbers, and every evaluation uses
/// the same ones.
class Evaluator {
 public:
  Evaluator(const RunPlan& plan, std::vector<comm::Prompt> prompts,
            std::vector<comm::Envelope>& outbox);

  [[nodiscard]] bool is_due(int64_t step) const;

  /// In a run that its caller leads, it first asks for the prompts, which may have changed.
  void begin(int64_t step, bool is_commanded);
  /// Returns false if the message is unexpected.
  bool on(const comm::EvalPromptsFetched& fetched);

  /// Returns further prompts to sample, so that at most `window` rows are held at once.
  std::vector<comm::Prompt> release(int64_t window);
  /// Records a row's completions, and requests their rewards.
  void fill(int64_t group, std::vector<comm::Completion> completions);
  /// Records a row's rewards. Returns false if the message is unexpected or malformed.
  bool on(const comm::Scored& scored);

  bool on(const comm::ImagesEncoded& encoded) { return released_.on(encoded); }

  /// As Batches::ask_again().
  std::vector<comm::Group> ask_again();

  /// Removes and returns the scored rows, in order, up to the first that is not yet scored.
  std::vector<EvaluatedRow> take_rows();

  [[nodiscard]] bool awaits_text_worker() const {
    return fetching_ || scoring_ > 0 || released_.is_waiting();
  }
  [[nodiscard]] bool is_done() const {
    return !fetching_ && result_.scored_groups.size() == prompts_.size();
  }
  Evaluation take() { return std::exchange(result_, {}); }

 private:
  void set_prompts(std::vector<comm::Prompt> prompts);

  const RunPlan& plan_;
  bool is_scheduled_;
  std::vector<comm::Prompt> prompts_;
  std::vector<comm::Envelope>& outbox_;
  ImageQueue released_{outbox_};
  bool has_images_ = false;
  Evaluation result_;
  std::map<int64_t, EvaluatedRow> held_;  // by group: released, but not yet taken
  int64_t scoring_ = 0;
  std::optional<comm::FetchEvalPrompts> fetching_;
};

}  // namespace cohort::run
