#pragma once

#include <cstdint>
#include <optional>

namespace cohort::run {

/// Measures one sampler's tokens per second of being busy, with recent steps counting most. It
/// also puts the sampler on trial while nothing is known of it.
///
/// A trial starts with one group at a time, since the sampler may be far slower than the others.
/// But a small batch makes even a fast device look slow. So the allowance doubles with each step
/// in which the sampler keeps up, and only the trial's last step counts as a measurement.
///
/// A sampler that seems too slow gets no work, and so could never show that it has recovered. After
/// a long rest it is therefore put on trial again.
class Throughput {
 public:
  static Throughput on_trial();

  void begin_group(double now);
  void end_group(double tokens, double now);

  /// `usual_seconds` is the longest step_seconds() of the samplers that are not on trial. A trial
  /// ends when the allowance reaches `most_groups`.
  void end_step(double now, double usual_seconds, int64_t most_groups);

  /// The time that it took for the groups that it has returned in this step.
  [[nodiscard]] double step_seconds() const { return step_seconds_; }
  [[nodiscard]] std::optional<double> tokens_per_second() const;
  /// How many groups it may have at once during a trial.
  [[nodiscard]] std::optional<int64_t> allowance() const { return allowance_; }

 private:
  double tokens_ = 0;
  double seconds_ = 0;
  double step_seconds_ = 0;
  int64_t groups_ = 0;        // that it has now
  double counted_until_ = 0;  // the end of the time that the sums cover
  double rest_until_ = 0;
  std::optional<int64_t> allowance_;
};

}  // namespace cohort::run
