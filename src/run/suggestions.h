#pragma once

#include <optional>
#include <span>
#include <string>

namespace cohort::run {

/// The known key that an unknown one most likely means: ours for a name of TRL's or verl's, the
/// same name in another section, or a near spelling.
std::optional<std::string> suggest_key(const std::string& unknown,
                                       std::span<const std::string> known);

}  // namespace cohort::run
