#pragma once

#include <functional>
#include <optional>
#include <string>

#include "comm/messages.h"
#include "comm/process_group.h"

namespace cohort::comm {

/// A member's end of the group that carries weights from the shards to the workers. It is apart
/// from the learner's mesh, so its failure harms nothing else.
class Broadcaster {
 public:
  /// The bytes of one shard of one buffer. Undefined if this member has no use for them.
  using Parts = std::function<at::Tensor(size_t shard, size_t buffer)>;

  Broadcaster(Site site, at::Device device) : site_(std::move(site)), device_(device) {}

  /// The group that this member is still in.
  [[nodiscard]] std::optional<int64_t> group() const { return group_id_; }

  /// Moves each buffer that trains from its shards to all members, and forms the seat's group first
  /// if it is new. On an error it leaves the group and returns the reason.
  std::optional<std::string> run(const Seat& seat, const Manifest& manifest, const Parts& parts);

 private:
  void move_buffers(const Manifest& manifest, const Parts& parts) const;

  Site site_;
  at::Device device_;
  std::optional<int64_t> group_id_;
  ProcessGroup group_;
};

}  // namespace cohort::comm
