#include "run/coordinator/throughput.h"

#include <utility>

namespace cohort::run {

void Throughput::begin_group(double now) {
  if (groups_++ == 0) busy_since_ = counted_until_ = now;
}

void Throughput::end_group(int64_t tokens, double now) {
  --groups_;
  tokens_ += static_cast<double>(tokens);
  seconds_ += now - std::exchange(counted_until_, now);
  has_worked_ = true;
}

bool Throughput::end_step(double now) {
  constexpr double kDecay = 0.75;
  // The rest is this many times its last work, so trying it again costs a twentieth at most.
  constexpr double kRest = 20;
  if (std::exchange(has_worked_, false)) {
    tokens_ *= kDecay;
    seconds_ *= kDecay;
    return false;
  }
  const bool has_rested = now - counted_until_ > kRest * (counted_until_ - busy_since_);
  if (groups_ > 0 || seconds_ == 0 || !has_rested) return false;
  *this = {};
  return true;
}

std::optional<double> Throughput::tokens_per_second() const {
  return seconds_ > 0 ? std::optional(tokens_ / seconds_) : std::nullopt;
}

}  // namespace cohort::run
