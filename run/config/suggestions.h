#pragma once

#include <optional>
#include <span>
#include <string>

namespace cohort::run {

/// The known key that an unknown one most likely means: cohort's name for a TRL or verl key, the
/// same name in another section, or a near spelling.
std::optional<std::string> suggest_key(const std::string& unknown,
                                       std::span<const std::string> known);

}  // namespace cohort::run
