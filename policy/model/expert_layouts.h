#pragma once

#include <string>
#include <vector>

#include "policy/model/layout.h"

namespace cohort::policy {

/// One tensor of a model's files. A parameter is one or more of them, end to end.
struct StoredPart {
  std::string name;
  std::vector<int64_t> shape;
};

/// The decoder stacks a layer's experts, and names them as transformers does in memory. This
/// returns the parts in which a family's own files hold such a parameter, or PEFT's its factors.
/// Any other is its own one part.
std::vector<StoredPart> in_original_layout(const Parameter& parameter);

}  // namespace cohort::policy
