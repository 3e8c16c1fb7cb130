#include "run/coordinator/throughput.h"

#include <utility>

namespace cohort::run {
namespace {

constexpr double kDecay = 0.8;     // of the sums, in each step
constexpr double kKeepsUp = 1.25;  // times the usual seconds
constexpr double kRest = 20;       // times its last step's seconds, so that trials cost little

}  // namespace

Throughput Throughput::on_trial() {
  Throughput unknown;
  unknown.allowance_ = 1;
  return unknown;
}

void Throughput::begin_group(double now) {
  if (groups_++ == 0) counted_until_ = now;
}

void Throughput::end_group(double tokens, double now) {
  const double seconds = now - std::exchange(counted_until_, now);
  --groups_;
  tokens_ += tokens;
  seconds_ += seconds;
  step_seconds_ += seconds;
}

void Throughput::end_step(double now, double usual_seconds, int64_t most_groups) {
  const double seconds = std::exchange(step_seconds_, 0);
  if (seconds == 0) {
    if (groups_ == 0 && seconds_ > 0 && now > rest_until_) *this = on_trial();
    return;
  }
  rest_until_ = now + (kRest * seconds);
  if (allowance_ && *allowance_ < most_groups && seconds <= kKeepsUp * usual_seconds) {
    *allowance_ *= 2;
    tokens_ = seconds_ = 0;
    return;
  }
  allowance_.reset();
  tokens_ *= kDecay;
  seconds_ *= kDecay;
}

std::optional<double> Throughput::tokens_per_second() const {
  return seconds_ > 0 ? std::optional(tokens_ / seconds_) : std::nullopt;
}

}  // namespace cohort::run
