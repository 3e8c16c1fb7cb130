#pragma once

#include <cstdint>

namespace cohort::policy {

/// The activation of an MLP's gate. Each is x · sigmoid(g(x)). For SiLU g(x) is x, and for GELU in
/// its tanh form it is x · (kGeluLinear + kGeluCubic · x²). kSigmoid is sigmoid(x) alone.
enum class Activation : uint8_t { kSilu, kGeluTanh, kSigmoid };

constexpr float kGeluLinear = 1.5957691216F;  // 2 √(2 / π)
constexpr float kGeluCubic = 0.044715F * kGeluLinear;

}  // namespace cohort::policy
