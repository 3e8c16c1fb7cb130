#include "comm/weight_source.h"

#include <ATen/Parallel.h>

#include <fmt/format.h>

#include "comm/buckets.h"
#include "comm/delta.h"

namespace cohort::comm {

WeightSource::WeightSource(const Site& site, const std::string& name, std::vector<Value> values)
    : values_(std::move(values)),
      parts_(values_.size()),
      broadcaster_(site, values_.at(0).shard.device()),
      server_(site, name,
              [this](const Message& request) { return answer(std::get<Fetch>(request)); }) {}

void WeightSource::renew(Part& part, const Value& value, bool with_deltas) {
  if (part.bytes.defined() && !value.trains) return;
  const at::Tensor now = on_host(value.shard.view(at::kByte));
  if (!part.bytes.defined()) {
    const bool can_share = !value.trains && value.shard.is_cpu();  // pinned memory is scarce
    part = {can_share ? now : now.clone(), checksum_of(now)};
    return;
  }
  part.earlier = with_deltas ? std::optional(part.checksum) : std::nullopt;
  part.deltas.assign(count_buckets(now), {});
  at::parallel_for(0, count_buckets(now), 1, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) {
      const auto before = bucket_of(part.bytes, index);
      const auto after = bucket_of(now, index);
      if (with_deltas) part.deltas[index] = make_delta(before, after);
      std::ranges::copy(after, before.begin());
    }
  });
  part.checksum = checksum_of(now);
}

Offer WeightSource::publish(const Publish& request) {
  const std::scoped_lock lock(mutex_);
  version_ = request.version;
  Offer offer{.shard = {server_.address()}, .group = broadcaster_.group()};
  for (size_t i = 0; i < values_.size(); ++i) {
    const Value& value = values_[i];
    renew(parts_[i], value, request.with_deltas);
    offer.buffers.push_back(
        {value.unit, value.trains, toString(value.shard.scalar_type()), parts_[i].bytes.numel()});
    offer.shard.checksums.push_back(parts_[i].checksum);
  }
  return offer;
}

Synced WeightSource::broadcast(const Seat& seat, const Manifest& manifest,
                               const std::function<void()>& pulse) {
  const auto own_parts = [&](size_t shard, size_t buffer) {
    pulse();
    return std::cmp_equal(shard, seat.rank) ? values_.at(buffer).shard.view(at::kByte)
                                            : at::Tensor();
  };
  return {.version = version_, .broadcast_error = broadcaster_.run(seat, manifest, own_parts)};
}

Bucket WeightSource::answer(const Fetch& request) {
  const std::scoped_lock lock(mutex_);
  const auto& [version, buffer, index, held] = request;
  if (version < 0 || version != version_ || buffer < 0 || buffer >= std::ssize(parts_) ||
      index < 0 || index >= count_buckets(parts_[buffer].bytes)) {
    throw std::runtime_error(fmt::format("Bucket {} of buffer {} of version {} is not published.",
                                         index, buffer, version));
  }
  const Part& part = parts_[buffer];
  if (held && held == part.earlier) {
    if (const auto& delta = part.deltas[index]) return {.is_delta = true, .bytes = *delta};
  }
  const auto whole = bucket_of(part.bytes, index);
  return {.bytes = {whole.begin(), whole.end()}};
}

}  // namespace cohort::comm
