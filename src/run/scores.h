#pragma once

#include <optional>
#include <span>
#include <stdexcept>

#include "comm/messages.h"
#include "run/config.h"
#include "run/step.h"

namespace cohort::run {

/// A reward function failed in a way that ends the run.
struct RewardFailure : std::runtime_error {
  using std::runtime_error::runtime_error;
};

comm::Score score_request(int64_t step, const comm::Group& group);

/// Puts what `on_error` says in place of each failed score, and weighs the functions. Returns
/// nothing if the message does not fit a group of that many members.
std::optional<GroupText> read_scores(comm::Scored scored, size_t members,
                                     std::span<const RewardConfig> rewards);

/// Throws RewardFailure if one function failed on every completion of these groups.
void refuse_total_failure(std::span<const GroupText> texts, std::span<const RewardConfig> rewards);

}  // namespace cohort::run
