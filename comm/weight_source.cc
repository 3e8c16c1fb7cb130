#include "comm/weight_source.h"

#include <ATen/Parallel.h>

#include <fmt/format.h>

#include "comm/buckets.h"
#include "comm/delta.h"

namespace cohort::comm {

WeightSource::WeightSource(const MachineInfo& machine_info, const std::string& name,
                           std::vector<Value> values)
    : values_(std::move(values)),
      parts_(values_.size()),
      broadcaster_(machine_info, values_.at(0).shard.device()),
      server_(machine_info, name,
              [this](const Message& request) { return answer(std::get<FetchBucket>(request)); }) {}

void WeightSource::update_snapshot(Part& part, const Value& value, bool with_deltas) {
  if (part.bytes.defined() && !value.trains) return;
  const at::Tensor now = on_host(value.shard.view(at::kByte));
  if (!part.bytes.defined()) {
    const bool can_share = !value.trains && value.shard.is_cpu();  // pinned memory is scarce
    part = {can_share ? now : now.clone(), checksum_of(now)};
    return;
  }
  part.delta_base = with_deltas ? std::optional(part.checksum) : std::nullopt;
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

ShardManifest WeightSource::publish(const Publish& request) {
  const std::scoped_lock lock(mutex_);
  version_ = request.version;
  ShardManifest shard_manifest{.shard = {server_.address()},
                               .broadcast_group = broadcaster_.group()};
  for (size_t i = 0; i < values_.size(); ++i) {
    const Value& value = values_[i];
    update_snapshot(parts_[i], value, request.with_deltas);
    shard_manifest.buffers.push_back(
        {value.unit, value.trains, toString(value.shard.scalar_type()), parts_[i].bytes.numel()});
    shard_manifest.shard.checksums.push_back(parts_[i].checksum);
  }
  return shard_manifest;
}

Synced WeightSource::broadcast(const BroadcastRank& broadcast_rank, const WeightManifest& manifest,
                               const std::function<void()>& on_progress) {
  const auto own_parts = [&](size_t shard, size_t buffer) {
    on_progress();
    return std::cmp_equal(shard, broadcast_rank.rank) ? values_.at(buffer).shard.view(at::kByte)
                                                      : at::Tensor();
  };
  return {.version = version_,
          .broadcast_error = broadcaster_.run(broadcast_rank, manifest, own_parts)};
}

Bucket WeightSource::answer(const FetchBucket& request) {
  const std::scoped_lock lock(mutex_);
  const auto& [version, buffer, index, held] = request;
  if (version < 0 || version != version_ || buffer < 0 || buffer >= std::ssize(parts_) ||
      index < 0 || index >= count_buckets(parts_[buffer].bytes)) {
    throw std::runtime_error(fmt::format("Bucket {} of buffer {} of version {} is not published.",
                                         index, buffer, version));
  }
  const Part& part = parts_[buffer];
  if (held && held == part.delta_base) {
    if (const auto& delta = part.deltas[index]) return {.is_delta = true, .bytes = *delta};
  }
  const auto whole = bucket_of(part.bytes, index);
  return {.bytes = {whole.begin(), whole.end()}};
}

}  // namespace cohort::comm
