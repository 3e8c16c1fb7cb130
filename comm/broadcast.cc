#include "comm/broadcast.h"

#include <ATen/ops/empty.h>

#include <fmt/format.h>

#include "comm/buckets.h"

namespace cohort::comm {

std::optional<std::string> Broadcaster::run(const BroadcastRank& broadcast_rank,
                                            const WeightManifest& manifest, const Parts& parts) {
  try {
    const Seconds timeout(machine_info_.heartbeat_timeout_s);
    if (group_id_ != broadcast_rank.broadcast_group) {
      // NCCL takes seconds to connect, within the time of its first collectives.
      group_ = {};
      group_ = {machine_info_,
                fmt::format("weights-{}", broadcast_rank.broadcast_group),
                static_cast<int>(broadcast_rank.rank),
                static_cast<int>(broadcast_rank.size),
                {timeout * (device_.is_cpu() ? 1 : 4), device_, /*may_fail=*/true}};
      group_id_ = broadcast_rank.broadcast_group;
    }
    move_buffers(manifest, parts);
    group_.set_timeout(timeout);
    return {};
  } catch (const std::exception& error) {
    group_ = {};  // after which nothing writes to the parts any more
    group_id_.reset();
    const std::string text = error.what();
    return text.substr(0, text.find('\n'));
  }
}

void Broadcaster::move_buffers(const WeightManifest& manifest, const Parts& parts) const {
  const int64_t bucket_bytes = device_.is_cpu() ? kGlooBucketBytes : kNcclBucketBytes;
  for (size_t buffer = 0; buffer < manifest.buffers.size(); ++buffer) {
    const BufferInfo& info = manifest.buffers[buffer];
    for (size_t shard = 0; shard < manifest.shards.size() && info.trains; ++shard) {
      const at::Tensor part = parts(shard, buffer);
      for (int64_t first = 0; first < info.shard_bytes; first += bucket_bytes) {
        const int64_t size = std::min(bucket_bytes, info.shard_bytes - first);
        group_.broadcast(part.defined() ? part.narrow(0, first, size)
                                        : at::empty({size}, at::device(device_).dtype(at::kByte)),
                         static_cast<int>(shard))();
      }
    }
  }
}

}  // namespace cohort::comm
