#include "comm/broadcast.h"

#include <fmt/format.h>
#include <future>
#include <thread>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <utility>

#include "comm/buckets.h"
#include "comm/nccl.h"
#include "comm/store.h"

namespace cohort::comm {
namespace {

constexpr const char* kStuck = "A broadcast could not be aborted.";

}  // namespace

std::optional<std::string> Broadcaster::run(const BroadcastRank& broadcast_rank,
                                            const WeightManifest& manifest, const Parts& parts) {
  try {
    if (group_id_ != broadcast_rank.broadcast_group) {
      leave();
      if (is_stuck_) return kStuck;
      join(broadcast_rank, std::ssize(manifest.shards));
    }
    move_buffers(manifest, parts);
    return {};
  } catch (const std::exception& error) {
    leave();  // after which nothing writes to the parts any more
    const std::string text = error.what();
    return text.substr(0, text.find('\n'));
  }
}

// NCCL takes seconds to connect, and workers join the shards' process groups one after the other.
// So a rank's timeout covers all of those until the first broadcast is over. A member that is
// missing altogether is noticed sooner, before any group is made.
void Broadcaster::join(const BroadcastRank& broadcast_rank, int64_t shards) {
  const auto [id, rank, size] = broadcast_rank;
  const bool is_worker = rank >= shards;
  const Seconds to_connect = timeout() * (device_.is_cpu() ? 1 : 4);
  await_members(*connect_to_store(machine_info_, fmt::format("weights-{}", id), to_connect), rank,
                size);
  const ProcessGroup::Options options{to_connect + (timeout() * (is_worker ? 0 : shards - 1)),
                                      device_, /*may_fail=*/true};
  const auto own_rank = static_cast<int>(is_worker ? 1 + rank - shards : 0);
  const auto members = static_cast<int>(1 + size - shards);
  for (int64_t shard = 0; shard < shards; ++shard) {
    if (!is_worker && shard != rank) continue;
    const auto group = std::make_shared<ProcessGroup>();
    call_with_deadline(options.timeout + kNcclConnectTimeout,
                       [=, place = machine_info_, name = fmt::format("weights-{}-{}", id, shard)] {
                         *group = {place, name, own_rank, members, options};
                       });
    groups_[shard] = *group;
  }
  group_id_ = id;
}

void Broadcaster::move_buffers(const WeightManifest& manifest, const Parts& parts) {
  const int64_t bucket_bytes = device_.is_cpu() ? kGlooBucketBytes : kNcclBucketBytes;
  for (size_t buffer = 0; buffer < manifest.buffers.size(); ++buffer) {
    if (!manifest.buffers[buffer].trains) continue;
    for (const auto& [shard, group] : groups_) {
      for (const at::Tensor& bucket : parts(shard, buffer).split(bucket_bytes)) {
        call_with_deadline(group.timeout(),
                           [own = group, bucket] { own.broadcast(bucket, /*root=*/0)(); });
      }
    }
  }
  for (const auto& [shard, group] : groups_) group.set_timeout(timeout());
}

void Broadcaster::leave() {
  group_id_.reset();
  for (auto& [shard, group] : std::exchange(groups_, {})) {
    try {
      call_with_deadline(timeout(), [last_copy = std::move(group)] {});  // its destructor aborts
    } catch (const std::exception&) {
      is_stuck_ = true;
    }
  }
}

void Broadcaster::call_with_deadline(Seconds timeout, std::function<void()> call) {
  // What the call holds is destroyed before it counts as done.
  std::packaged_task<void()> task(
      [call = std::move(call)]() mutable { std::exchange(call, {})(); });
  std::future<void> done = task.get_future();
  std::thread(std::move(task)).detach();
  if (done.wait_for(2 * timeout) == std::future_status::timeout) {
    is_stuck_ = true;
    throw std::runtime_error(kStuck);
  }
  done.get();
}

}  // namespace cohort::comm
