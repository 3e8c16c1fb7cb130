#include "comm/weight_mirror.h"

#include <ATen/ops/empty.h>

#include <fmt/format.h>
#include <random>

#include "comm/buckets.h"
#include "comm/delta.h"
#include "comm/server.h"
#include "policy/checksum.h"
#include "policy/upload.h"

namespace cohort::comm {
namespace {

constexpr size_t kBucketsInFlight = 8;

at::ScalarType dtype_of(const BufferInfo& info) {
  for (const at::ScalarType dtype : {at::kFloat, at::kBFloat16, at::kHalf, at::kByte}) {
    if (info.dtype == toString(dtype)) return dtype;
  }
  throw std::runtime_error("The manifest names an unknown dtype.");
}

void write_bucket(const Bucket& bucket, std::span<uint8_t> place) {
  if (bucket.is_delta) {
    apply_delta(bucket.bytes, place);
    return;
  }
  if (bucket.bytes.size() != place.size()) throw std::runtime_error("A bucket has the wrong size.");
  std::ranges::copy(bucket.bytes, place.begin());
}

}  // namespace

void WeightMirror::allocate_buffers(const WeightManifest& manifest) {
  if (!buffers_.empty()) return;
  for (const BufferInfo& info : manifest.buffers) {
    buffers_.push_back({at::empty({std::ssize(manifest.shards), info.shard_bytes},
                                  at::device(device_).dtype(at::kByte))});
    buffers_.back().held.resize(manifest.shards.size());
  }
}

WeightMirror::Version WeightMirror::sync(const Sync& request,
                                         const std::function<void()>& on_progress) {
  const WeightManifest& manifest = request.manifest;
  allocate_buffers(manifest);
  Version version{.report = {manifest.version}};
  if (request.broadcast_rank)
    version.report = receive_broadcast(*request.broadcast_rank, manifest, on_progress);
  const size_t first = std::random_device()();  // so that the workers do not all queue at one rank
  for (size_t turn = 0; turn < manifest.shards.size(); ++turn) {
    version.report.bytes +=
        fetch_or_retry(manifest, (first + turn) % manifest.shards.size(), on_progress);
  }

  for (size_t i = 0; i < buffers_.size(); ++i) {
    const BufferInfo& info = manifest.buffers.at(i);
    if (std::ssize(version.units) <= info.unit) version.units.emplace_back();
    at::Tensor& parts = buffers_[i].parts;
    version.units.at(info.unit).push_back(parts.defined() ? parts.view(-1).view(dtype_of(info))
                                                          : parts);
    if (!info.trains) parts.reset();  // no delta will need it
  }
  return version;
}

Synced WeightMirror::receive_broadcast(const BroadcastRank& broadcast_rank,
                                       const WeightManifest& manifest,
                                       const std::function<void()>& on_progress) {
  Synced report{manifest.version};
  std::vector<at::Tensor> parts;
  std::vector<std::optional<uint64_t>*> held;
  report.broadcast_error =
      broadcaster_.run(broadcast_rank, manifest, [&](size_t shard, size_t buffer) {
        on_progress();
        held.push_back(&buffers_.at(buffer).held.at(shard));
        return parts.emplace_back(buffers_[buffer].parts[static_cast<int64_t>(shard)]);
      });
  if (broadcaster_.is_stuck()) throw SyncError("could not abort a broadcast of the weights");
  const std::vector<uint64_t> checksums = policy::checksums_of(parts);
  for (size_t i = 0; i < parts.size(); ++i) {
    *held[i] = checksums[i];
    report.bytes += parts[i].numel();
  }
  return report;
}

int64_t WeightMirror::fetch_or_retry(const WeightManifest& manifest, size_t shard,
                                     const std::function<void()>& on_progress) {
  // The connection may have ended long ago, in a fault of the network that has since healed.
  for (bool is_retry = false;; is_retry = true) {
    try {
      return fetch(manifest, shard, on_progress);
    } catch (const std::runtime_error& error) {
      sources_.erase(shard);  // which also drops the answers still in flight
      if (!is_retry) continue;
      throw SyncError(fmt::format("could not fetch version {} of the weights from rank-{} ({})",
                                  manifest.version, shard, error.what()));
    }
  }
}

int64_t WeightMirror::fetch(const WeightManifest& manifest, size_t shard,
                            const std::function<void()>& on_progress) {
  const ShardInfo& source = manifest.shards[shard];
  const auto part = [&](size_t buffer) {
    return buffers_[buffer].parts[static_cast<int64_t>(shard)];
  };
  std::vector<std::pair<size_t, bool>> stale;  // a buffer, and whether a delta may come for it
  std::vector<FetchBucket> requests;
  for (size_t i = 0; i < buffers_.size(); ++i) {
    std::optional<uint64_t>& held = buffers_[i].held.at(shard);
    if (held == source.checksums.at(i)) continue;
    stale.emplace_back(i, held.has_value());
    for (int64_t index = 0; index < count_buckets(part(i)); ++index) {
      requests.push_back({manifest.version, static_cast<int64_t>(i), index, held});
    }
    held.reset();
  }
  if (stale.empty()) return 0;

  Dealer& socket = sources_.try_emplace(shard, route(machine_info_, source.address)).first->second;
  const Seconds timeout(machine_info_.heartbeat_timeout_s);
  int64_t bytes = 0;
  size_t sent = 0;
  size_t answered = 0;
  for (const auto& [i, is_held] : stale) {
    const at::Tensor host = is_held ? policy::on_host(part(i)) : policy::empty_on_host(part(i));
    for (int64_t index = 0; index < count_buckets(host); ++index, ++answered) {
      while (sent < std::min(requests.size(), answered + kBucketsInFlight))
        socket.send(requests[sent++]);
      const auto bucket = socket.await<Bucket>(timeout, on_progress);
      write_bucket(bucket, bucket_of(host, index));
      bytes += std::ssize(bucket.bytes);
    }
    if (policy::checksums_of({&host, 1})[0] != source.checksums[i])
      throw std::runtime_error("A checksum failed.");
    part(i).copy_(host);  // on a CPU they are the same memory, and nothing moves
    buffers_[i].held[shard] = source.checksums[i];
  }
  return bytes;
}

}  // namespace cohort::comm
