#pragma once

#include <c10/core/ScalarType.h>

#include <fmt/format.h>
#include <stdexcept>

namespace cohort::policy {

/// Thrown when a version of the weights gives non-finite logits. It must not be saved or resumed.
struct NonFiniteWeights : std::runtime_error {
  NonFiniteWeights(int64_t non_finite_version, c10::ScalarType dtype)
      : std::runtime_error(fmt::format(
            "Version {} of the weights gives logits that are not finite. {}{}", non_finite_version,
            non_finite_version == 0 ? "Check the model's files"
                                    : "A new run needs a lower optimizer.learning_rate",
            dtype == c10::kHalf ? ", or try bf16-mixed, which has more range." : ".")),
        version(non_finite_version) {}

  int64_t version;
};

}  // namespace cohort::policy
