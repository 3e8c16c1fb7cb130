#pragma once

#include <c10/core/ScalarType.h>

#include <fmt/format.h>
#include <stdexcept>

namespace cohort::policy {

/// A version of the weights gives logits that are not finite, so it must not be saved or resumed.
struct UnsoundWeights : std::runtime_error {
  UnsoundWeights(int64_t unsound_version, c10::ScalarType dtype)
      : std::runtime_error(fmt::format(
            "Version {} of the weights gives logits that are not finite. {}{}", unsound_version,
            unsound_version == 0 ? "Check the model's files"
                                 : "A new run needs a lower optimizer.learning_rate",
            dtype == c10::kHalf ? ", or try bf16-mixed, which has more range." : ".")),
        version(unsound_version) {}

  int64_t version;
};

}  // namespace cohort::policy
