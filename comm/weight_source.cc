#include "comm/weight_source.h"

#include <ATen/Parallel.h>
#include <c10/core/StreamGuard.h>

#include <fmt/format.h>

#include "comm/buckets.h"
#include "comm/delta.h"
#include "policy/checksum.h"
#include "policy/upload.h"

namespace cohort::comm {
namespace {

std::optional<c10::Stream> side_stream_of(at::Device device) {
  if (device.is_cpu()) return {};
  return c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device);
}

}  // namespace

WeightSource::WeightSource(const MachineInfo& machine_info, const std::string& name,
                           std::vector<Value> values)
    : values_(std::move(values)),
      side_stream_(side_stream_of(values_.at(0).shard.device())),
      parts_(values_.size()),
      broadcaster_(machine_info, values_.at(0).shard.device()),
      server_(machine_info, name,
              [this](const Message& request) { return answer(std::get<FetchBucket>(request)); }) {}

at::Tensor WeightSource::snapshot_of(const Value& value) const {
  const c10::OptionalStreamGuard guard(side_stream_);  // publish() has waited for the values
  return value.shard.view(at::kByte).to(at::kCPU, /*non_blocking=*/false, /*copy=*/value.trains);
}

void WeightSource::update_snapshot(Part& part, const Value& value) const {
  if (!part.snapshot.defined()) {
    part.snapshot = snapshot_of(value);
    return;
  }
  const at::Tensor now = policy::on_host(value.shard.view(at::kByte));
  part.delta_base = part.checksum;
  part.deltas.assign(count_buckets(now), {});
  at::parallel_for(0, count_buckets(now), 1, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) {
      const auto before = bucket_of(part.snapshot, index);
      const auto after = bucket_of(now, index);
      part.deltas[index] = make_delta(before, after);
      std::ranges::copy(after, before.begin());
    }
  });
}

ShardManifest WeightSource::publish(const Publish& request) {
  const std::scoped_lock lock(mutex_);
  const auto is_new = [&](const Value& value) { return value.trains || version_ < 0; };
  std::vector<at::Tensor> changed;
  for (const Value& value : values_) {
    if (is_new(value)) changed.push_back(value.shard);
  }
  const std::vector<uint64_t> checksums = policy::checksums_of(changed);

  ShardManifest shard_manifest{.shard = {server_.address()},
                               .broadcast_group = broadcaster_.group()};
  auto checksum = checksums.begin();
  for (size_t i = 0; i < values_.size(); ++i) {
    const Value& value = values_[i];
    Part& part = parts_[i];
    if (value.trains && request.with_snapshot) {
      update_snapshot(part, value);
    } else if (value.trains) {
      part = {};
    }
    if (is_new(value)) part.checksum = *checksum++;
    shard_manifest.buffers.push_back({value.unit, value.trains, toString(value.shard.scalar_type()),
                                      static_cast<int64_t>(value.shard.nbytes())});
    shard_manifest.shard.checksums.push_back(part.checksum);
  }
  version_ = request.version;
  return shard_manifest;
}

Synced WeightSource::broadcast(const BroadcastRank& broadcast_rank, const WeightManifest& manifest,
                               const std::function<void()>& on_progress) {
  const auto own_parts = [&](size_t /*shard*/, size_t buffer) {
    on_progress();
    return values_.at(buffer).shard.view(at::kByte);
  };
  return {.version = version_,
          .broadcast_error = broadcaster_.run(broadcast_rank, manifest, own_parts)};
}

Bucket WeightSource::answer(const FetchBucket& request) {
  const std::scoped_lock lock(mutex_);
  const auto& [version, buffer, index, held] = request;
  if (version < 0 || version != version_ || buffer < 0 || buffer >= std::ssize(parts_) ||
      index < 0 || index >= count_buckets(values_[buffer].shard)) {
    throw std::runtime_error(fmt::format("Bucket {} of buffer {} of version {} is not published.",
                                         index, buffer, version));
  }
  Part& part = parts_[buffer];
  if (!part.snapshot.defined()) part.snapshot = snapshot_of(values_[buffer]);
  if (held && held == part.delta_base) {
    if (const auto& delta = part.deltas[index]) return {.is_delta = true, .bytes = *delta};
  }
  const auto whole = bucket_of(part.snapshot, index);
  return {.bytes = {whole.begin(), whole.end()}};
}

}  // namespace cohort::comm
