#pragma once

#include <deque>
#include <map>
#include <optional>
#include <vector>

#include "comm/protocol/message.h"
#include "run/config/plan.h"
#include "run/config/step.h"
#include "run/coordinator/image_queue.h"

namespace cohort::run {

/// The batches that are not yet trained on, while their prompts are fetched, sampled and scored. A
/// group is one prompt and its completions. Groups are numbered in the order of the data, and that
/// number fixes a group's place in its batch, whatever the order in which results arrive.
///
/// Dynamic sampling (as in DAPO) replaces groups whose rewards have zero variance. Once all groups
/// of a batch are scored, the batch fetches one more prompt for each group that it is short of, and
/// these are sampled and scored in turn. It is settled when enough groups have variance, or after
/// grpo.dynamic_sampling such rounds; zero-variance groups then fill the places left. The next
/// batch is fetched only after that, so the rows of a batch never depend on timing.
class Batches {
 public:
  /// `saved` are a checkpoint's prefetched groups, which need no sampling. Requests for the text
  /// worker, which has the data and the rewards, go to `outbox`.
  Batches(const RunPlan& plan, const Position& start, const std::vector<PrefetchedGroup>& saved,
          std::vector<comm::Envelope>& outbox);

  /// Allows the batches up to that of `step` to be fetched.
  void release(int64_t step);

  /// These return the prompts to sample now, or nothing if the message is unexpected.
  std::optional<std::vector<comm::Prompt>> on(const comm::PromptsFetched& fetched);
  std::optional<std::vector<comm::Prompt>> on(const comm::ImagesEncoded& encoded);
  /// Records a group's rewards. Returns false if the message is unexpected or malformed.
  bool on(const comm::Scored& scored);
  /// Records what the user's function has made of a batch's rewards, on the same terms.
  bool on(const comm::AdvantagesComputed& computed);

  /// Records a group's completions, and requests their rewards. Call it once for each prompt to
  /// sample.
  void fill(int64_t group, std::vector<comm::Completion> completions);

  /// Repeats the unanswered requests for a new text worker, but for those of rewards. It gives up
  /// the groups that were to be scored, which the caller fills or has played again.
  std::vector<comm::Group> ask_again();

  /// Whether the step's batch needs nothing more from a sampler, and a checkpoint could hold it.
  [[nodiscard]] bool is_sampled(int64_t step) const;
  /// Whether the step's batch is ready to train on.
  [[nodiscard]] bool is_scored(int64_t step) const;
  [[nodiscard]] bool are_all_scored() const { return is_scored(released_step_); }
  /// Whether the oldest batch is sampled, but some of its rewards are missing.
  [[nodiscard]] bool awaits_only_rewards() const;
  [[nodiscard]] bool awaits_text_worker() const { return fetching_ > 0 || scoring_ > 0; }

  /// Returns the oldest batch's next groups that are scored, in order and with their advantages,
  /// which must each depend on their own group alone.
  std::vector<comm::Group> take_scored();

  /// Copies the oldest batch into `step`, with its advantages, and advances the step's position
  /// in the data. The batch stays until pop(), since a checkpoint of the previous step includes it.
  void copy_oldest(Step& step) const;
  void pop();

  /// The sampled groups of the oldest `count` batches, including those that were replaced.
  [[nodiscard]] std::vector<PrefetchedGroup> sampled_groups(int64_t count) const;

 private:
  struct Batch {
    int64_t step = 0;
    int64_t first_group = 0;
    int64_t cursor = 0;               // the rows consumed after this batch
    std::vector<comm::Group> groups;  // replacements follow the first ones
    std::vector<ScoredGroup> scored_groups;
    int64_t sampled = 0;
    int64_t scored = 0;
    int64_t in_order = 0;  // with RunPlan::scores_in_order, the groups that have had their turn
    size_t taken = 0;      // by take_scored()
    int64_t rounds = 0;    // rounds of replacements so far
    bool is_settled = false;
    std::vector<size_t> kept;                     // once it is settled, the groups to train on
    std::vector<std::vector<double>> advantages;  // of those, by member
    std::vector<std::vector<std::vector<double>>> token_advantages;  // from a user's function
  };

  void fetch_next_batch();
  void fetch_prompts(int64_t count);
  std::vector<comm::Prompt> end_fetch();
  void restore(PrefetchedGroup saved);
  Batch& place(int64_t group, std::vector<comm::Completion> completions);
  bool request_call(const Batch& batch, int64_t index);
  void settle_or_replace(Batch& batch);
  void settle(Batch& batch);
  void compute_advantages(Batch& batch);
  Batch* batch_of(int64_t group);
  [[nodiscard]] bool is_dynamic() const { return plan_.learner.grpo.dynamic_sampling > 0; }
  /// Whether a batch must be scored before a checkpoint can hold it.
  [[nodiscard]] bool saves_when_scored() const { return is_dynamic() || plan_.saves_scores(); }

  const RunPlan& plan_;
  std::vector<comm::Envelope>& outbox_;
  ImageQueue fetched_{outbox_};
  std::deque<Batch> batches_;
  int64_t oldest_step_;
  int64_t next_group_;
  int64_t cursor_;
  int64_t released_step_ = 0;
  std::map<int64_t, PrefetchedGroup> saved_;
  int64_t fetching_ = 0;  // prompts requested for the newest batch
  int64_t scoring_ = 0;   // groups whose rewards are awaited, and batches whose advantages are
};

}  // namespace cohort::run
