#pragma once

#include <array>
#include <cstdint>
#include <optional>

namespace cohort::learner {

enum class LossType : uint8_t { kDapo };

struct GrpoOptions {
  LossType loss_type = LossType::kDapo;
  double epsilon = 0.2;
  std::optional<double> epsilon_high;  // unset: epsilon
  double beta = 0;
  bool use_bias_correction_kl = true;
};

enum class Schedule : uint8_t { kConstant, kLinear, kCosine };

struct OptimizerOptions {
  double learning_rate = 1e-6;
  std::array<double, 2> betas = {0.9, 0.999};
  double eps = 1e-8;
  double weight_decay = 0;
  double max_grad_norm = 1;  // 0 does not clip
  Schedule schedule = Schedule::kConstant;
  double warmup_steps = 0;  // below 1: a share of the run
  double min_lr_rate = 0;
};

struct Options {
  GrpoOptions grpo;
  OptimizerOptions optimizer;
  int64_t micro_batch_tokens = 2048;
};

}  // namespace cohort::learner
