#pragma once

#include <nlohmann/json.hpp>
#include <string>

namespace cohort::run {

/// Returns a reward's kwargs with "[hidden]" in place of each secret. docs/rewards.md says what
/// counts as one, and python/cohort/secrets.py has the same rule. `name` is that of the value.
nlohmann::json without_secrets(nlohmann::json value, const std::string& name = "");

}  // namespace cohort::run
