#pragma once

#include <span>
#include <string>
#include <vector>

#include "comm/protocol/trajectory.h"

namespace cohort::rollout {

/// What ends a completion before its length limit: an EOS token, or a stop string. Strings are
/// matched on bytes, so one may span tokens, end inside one, or have a character that tokens split.
struct StopRule {
  comm::TokenIds eos_ids;
  std::vector<std::string> strings;
  std::vector<std::string> token_bytes;  // what each id adds to the text; needed only with strings

  /// Whether the last of the sampled `ids` ends the completion, given that no earlier one did.
  /// `more_strings` count like `strings`.
  [[nodiscard]] bool stops(std::span<const int32_t> ids,
                           std::span<const std::string> more_strings = {}) const;
};

}  // namespace cohort::rollout
