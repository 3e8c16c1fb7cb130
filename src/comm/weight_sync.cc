#include "comm/weight_sync.h"

#include <format>
#include <utility>

namespace cohort::comm {

int64_t LocalTransport::send(WeightVersion weights) {
  sent_ = std::move(weights);
  return 0;
}

WeightVersion LocalTransport::receive(int64_t version) {
  if (sent_.version != version) {
    throw std::logic_error(std::format("Version {} of the weights was not sent.", version));
  }
  return std::exchange(sent_, {});
}

}  // namespace cohort::comm
