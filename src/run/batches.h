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
/// its place by the order of the data, never by the order of arrival.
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

  [[nodiscard]] bool is_sampled(int64_t step) const;
  [[nodiscard]] bool is_scored(int64_t step) const;
  [[nodiscard]] bool awaits_text_worker() const { return is_drawing_ || scoring_ > 0; }

  /// Copies the oldest batch into a step, and moves its position over the data. The batch stays
  /// until pop(), as a checkpoint of the step before holds it.
  void copy_oldest(Step& step) const;
  void pop();

  /// The sampled groups of the oldest `count` batches.
  [[nodiscard]] std::vector<comm::Group> sampled_groups(int64_t count) const;

 private:
  struct Batch {
    int64_t cursor = 0;  // after it
    std::vector<comm::Group> groups;
    std::vector<GroupText> texts;
    int64_t sampled = 0;
    int64_t scored = 0;
  };

  void draw();
  [[nodiscard]] int64_t drawn_groups() const {
    return first_group_ + (std::ssize(batches_) * size_);
  }

  const Config& config_;
  std::vector<comm::Envelope>& outbox_;
  int64_t size_;  // groups in a batch
  std::deque<Batch> batches_;
  int64_t first_step_;  // these two are the oldest batch's
  int64_t first_group_;
  int64_t cursor_;
  int64_t released_step_ = 0;
  std::map<int64_t, comm::Group> saved_;
  bool is_drawing_ = false;
  int64_t scoring_ = 0;
};

}  // namespace cohort::run
