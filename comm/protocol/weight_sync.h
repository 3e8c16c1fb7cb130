#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "comm/protocol/control.h"
#include "comm/protocol/fields.h"

/// How a new version of the weights gets from the learner's ranks to the samplers.
///
/// The ranks publish it. Each rollout worker is then sent a manifest, receives the weights by a
/// broadcast or by fetching them over ZeroMQ, and checks them against the manifest's checksums.
namespace cohort::comm {

/// One flat buffer of weights.
struct BufferInfo {
  int64_t unit = 0;
  bool trains = true;
  std::string dtype;
  int64_t shard_bytes = 0;
  COHORT_FIELDS(unit, trains, dtype, shard_bytes)
};

/// Where one shard of the weights is served, and what it holds.
struct ShardInfo {
  Address address;
  std::vector<uint64_t> checksums;  // one for each buffer
  COHORT_FIELDS(address, checksums)
};

/// One rank's part of a WeightManifest.
struct ShardManifest {
  std::vector<BufferInfo> buffers;
  ShardInfo shard;
  std::optional<int64_t> broadcast_group;  // the broadcast group that the rank is still in
  std::string gpu;                         // the UUID of the rank's GPU, or empty on a CPU
  COHORT_FIELDS(buffers, shard, broadcast_group, gpu)
};

/// All that a worker needs to fetch and check one version of the weights.
struct WeightManifest {
  int64_t version = 0;
  std::vector<BufferInfo> buffers;
  std::vector<ShardInfo> shards;
  COHORT_FIELDS(version, buffers, shards)
};

/// A member's rank in a broadcast group. The learner's shards come before the workers.
struct BroadcastRank {
  int64_t broadcast_group = 0;
  int64_t rank = 0;
  int64_t size = 0;
  COHORT_FIELDS(broadcast_group, rank, size)
};

/// Tells a rank to hand the learner's weights to its own sampler, and to serve them to workers.
struct Publish {
  int64_t version = 0;
  /// Copy it to the host now, with its differences from the last version. Otherwise workers can
  /// fetch it only until the next update.
  bool with_snapshot = false;
  COHORT_MESSAGE(Publish, version, with_snapshot)
};

struct Published {
  int64_t version = 0;
  int64_t bytes = 0;  // gathered from other ranks, for the rank's own sampler
  /// Set by the ranks of the first replica, in a run that takes workers.
  std::optional<ShardManifest> shard_manifest;
  COHORT_MESSAGE(Published, version, bytes, shard_manifest)
};

/// Tells a worker to pause until its Sync, so that all members enter the broadcast together.
struct GetReady {
  COHORT_MESSAGE(GetReady)
};

struct Ready {
  std::optional<int64_t> broadcast_group;  // the broadcast group that the worker is still in
  std::string gpu;                         // the UUID of the worker's GPU, or empty on a CPU
  COHORT_MESSAGE(Ready, broadcast_group, gpu)
};

/// Tells a worker to receive a version, or a rank to broadcast its shard of it.
struct Sync {
  WeightManifest manifest;
  std::optional<BroadcastRank> broadcast_rank;  // unset: the worker fetches all over ZeroMQ
  COHORT_MESSAGE(Sync, manifest, broadcast_rank)
};

struct Synced {
  int64_t version = 0;
  int64_t bytes = 0;  // that the worker received
  std::optional<std::string> broadcast_error;
  COHORT_MESSAGE(Synced, version, bytes, broadcast_error)
};

/// A worker asks a rank for one bucket of one buffer. The rank answers requests in order.
struct FetchBucket {
  int64_t version = 0;
  int64_t buffer = 0;
  int64_t index = 0;
  std::optional<uint64_t> held;  // the checksum of the worker's copy, from which a delta may start
  COHORT_MESSAGE(FetchBucket, version, buffer, index, held)
};

struct Bucket {
  bool is_delta = false;
  Bytes bytes;
  COHORT_MESSAGE(Bucket, is_delta, bytes)
};

}  // namespace cohort::comm
