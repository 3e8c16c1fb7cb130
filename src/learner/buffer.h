#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "comm/process_group.h"
#include "learner/options.h"
#include "policy/model_files.h"
#include "policy/weights.h"

namespace cohort::learner {

/// The part of one parameter that lies in a shard.
struct Piece {
  const policy::Parameter* parameter;
  int64_t first;   // within the parameter
  int64_t offset;  // within the shard
  int64_t size;

  [[nodiscard]] at::Tensor of(const at::Tensor& shard) const {
    return shard.narrow(0, offset, size);
  }
};

/// One rank's shard of one flat buffer. All shards have one size, and zeros pad the last ones.
struct Buffer {
  policy::BufferLayout layout;
  int64_t begin = 0;  // of the shard, within the whole buffer
  at::Tensor value;   // what travels to the decoder: the master, rounded once per update
  at::Tensor master;  // this and `grad` are undefined in a frozen buffer
  at::Tensor grad;
  policy::Rounding rounding = policy::Rounding::kNearest;

  [[nodiscard]] bool trains() const { return master.defined(); }
  [[nodiscard]] std::vector<Piece> pieces() const;
  [[nodiscard]] policy::Dither dither(const Piece& piece) const;

  /// Makes the values from the masters, as an update leaves them.
  void round_masters() const;
};

using Unit = std::vector<Buffer>;

/// Reads this rank's shard of each unit, and nothing else of the files.
std::vector<Unit> load_units(const policy::ModelFiles& files, const policy::Ops& ops,
                             const comm::ProcessGroup& shards, const Options& options);

/// The same values, kept as they are now. Buffers that are frozen already are shared, not copied.
std::vector<Unit> frozen_copy(std::vector<Unit> units);

}  // namespace cohort::learner
