#pragma once

#include <cstdint>
#include <optional>

namespace cohort::run {

/// Measures one sampler's tokens per second of being busy, with recent steps counting most.
class Throughput {
 public:
  void begin_group(double now);
  void end_group(int64_t tokens, double now);

  /// Ages the measurement. A sampler that seems too slow gets no work, and so could never show
  /// that it has recovered. Its measurement is therefore dropped after a long rest, which this
  /// reports by returning true.
  bool end_step(double now);

  [[nodiscard]] std::optional<double> tokens_per_second() const;

 private:
  double tokens_ = 0;
  double seconds_ = 0;
  int64_t groups_ = 0;        // that it has now
  double busy_since_ = 0;     // when it last had none
  double counted_until_ = 0;  // the end of the time that `seconds_` covers
  bool has_worked_ = false;   // in this step
};

}  // namespace cohort::run
