#pragma once

#include <span>
#include <string>

namespace cohort::run {

/// The end of a sentence on an unknown key: cohort's name for a TRL or verl key with any change of
/// unit, that cohort lacks the feature, the same name in another section, or a near spelling.
std::string advice_on_key(const std::string& unknown, std::span<const std::string> known);

}  // namespace cohort::run
