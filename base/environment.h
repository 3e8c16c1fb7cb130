#pragma once

#include <cstdlib>
#include <string>

namespace cohort {

/// Returns the variable's value, or an empty string if it is not set.
inline std::string environment_variable(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): nothing sets any
  return value != nullptr ? value : "";
}

}  // namespace cohort
