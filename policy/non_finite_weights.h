#pragma once

#include <c10/core/ScalarType.h>

#include <fmt/format.h>
#include <stdexcept>

namespace cohort::policy {

/// Thrown when a version of the weights gives non-finite logits. It must not be saved or resumed.
struct NonFiniteWeights : std::runtime_error {
  NonFiniteWeights(int64_t non_finite_version, c10::ScalarType dtype)
      : std::runtime_error(fmt::format(
            "The weights give logits that are not finite{}.",
            dtype == c10::kHalf ? " in fp16, which has less range than bf16-mixed" : "")),
        version(non_finite_version) {}

  int64_t version;
};

}  // namespace cohort::policy
