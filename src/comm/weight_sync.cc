#include "comm/weight_sync.h"

#include <format>
#include <utility>

namespace cohort::comm {

Bucket LocalTransport::receive(int64_t version, size_t unit) {
  if (sent_.version != version || sent_.unit != unit) {
    throw std::logic_error(
        std::format("Unit {} of version {} of the weights was not sent.", unit, version));
  }
  return std::exchange(sent_, {});
}

}  // namespace cohort::comm
