#pragma once

#include <deque>
#include <map>
#include <optional>
#include <vector>

#include "comm/messages.h"
#include "run/config.h"
#include "run/step.h"

namespace cohort::run {

/// The batches that are not yet trained on, as they are drawn, sampled and scored. Each group has
/// its place by the order of the data, never by the order of arrival. So under dynamic sampling a
/// batch draws all its replacements before the next batch is drawn.
class Batches {
 public:
  /// `saved` are groups that a checkpoint holds. Requests for the text worker go to `outbox`.
  Batches(const Config& config, const Position& start, const std::vector<comm::Group>& saved,
          std::vector<comm::Envelope>& outbox);

  /// Draws the batches up to that of `step`.
  void release(int64_t step);

  /// Returns the prompts to sample, or nothing if the message does not fit.
  std::optional<std::vector<comm::Prompt>> on(const comm::Drawn& drawn);
  bool on(const comm::Scored& scored);

  /// Takes the completions of a prompt that was returned above, once.
  void fill(int64_t group, std::vector<comm::Completion> completions);

  /// Whether the batch needs nothing more from a sampler, or from anybody.
  [[nodiscard]] bool is_sampled(int64_t step) const;
  [[nodiscard]] bool is_scored(int64_t step) const;
  [[nodiscard]] bool awaits_text_worker() const { return drawing_ > 0 || scoring_ > 0; }

  /// Copies the oldest batch into a step, and moves its position over the data. The batch stays
  /// until pop(), as a checkpoint of the step before holds it.
  void copy_oldest(Step& step) const;
  void pop();

  /// The sampled groups of the oldest `count` batches, with those that were replaced.
  [[nodiscard]] std::vector<comm::Group> sampled_groups(int64_t count) const;

 private:
  struct Batch {
    int64_t step = 0;
    int64_t first_group = 0;
    int64_t cursor = 0;               // after it
    std::vector<comm::Group> groups;  // replacements follow the first ones
    std::vector<GroupText> texts;
    int64_t sampled = 0;
    int64_t scored = 0;
    int64_t rounds = 0;  // of replacements
    bool is_settled = false;
  };

  void draw_next_batch();
  void draw(int64_t count);
  void settle_or_replace(Batch& batch);
  Batch* batch_of(int64_t group);
  [[nodiscard]] bool is_dynamic() const { return config_.learner.grpo.dynamic_sampling > 0; }

  const Config& config_;
  std::vector<comm::Envelope>& outbox_;
  std::deque<Batch> batches_;
  int64_t oldest_step_;
  int64_t next_group_;
  int64_t cursor_;
  int64_t released_step_ = 0;
  std::map<int64_t, comm::Group> saved_;
  int64_t drawing_ = 0;  // groups, for the newest batch
  int64_t scoring_ = 0;
};

}  // namespace cohort::run
