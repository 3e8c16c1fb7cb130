#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "comm/process_group.h"
#include "learner/options.h"
#include "policy/model/layout.h"
#include "policy/model/model_files.h"
#include "policy/ops/ops.h"

namespace cohort::learner {

/// The part of one parameter that lies in a shard.
struct Piece {
  const policy::Parameter* parameter;
  int64_t first;   // the index of its first element within the parameter
  int64_t offset;  // the index of its first element within the shard
  int64_t size;

  /// Views this piece in a tensor that has the shard's layout.
  [[nodiscard]] at::Tensor of(const at::Tensor& shard) const {
    return shard.narrow(0, offset, size);
  }
};

/// One rank's shard of a flat buffer, which holds parameters end to end like FSDP's FlatParameter.
/// All shards have the same size, and zeros pad the last ones.
struct Buffer {
  policy::BufferLayout layout;
  int64_t begin = 0;  // the shard's offset within the whole buffer
  at::Tensor value;   // what is all-gathered for the decoder: the master, rounded once per update
  at::Tensor master;  // the weights that the optimizer updates; undefined if frozen
  at::Tensor grad;    // undefined if frozen
  policy::Rounding rounding = policy::Rounding::kNearest;

  [[nodiscard]] bool trains() const { return master.defined(); }
  [[nodiscard]] std::vector<Piece> pieces() const;
  [[nodiscard]] policy::Dither dither(const Piece& piece) const;

  /// Rounds `master` into `value`, exactly as an optimizer update does.
  void round_masters() const;
};

/// The buffers that are all-gathered together: those of a policy::UnitLayout.
using Unit = std::vector<Buffer>;

/// Reads this rank's shard of each unit, and nothing else of the files. Unless the model `trains`,
/// it gets no masters and no gradients.
std::vector<Unit> load_units(const policy::ModelFiles& files, const policy::Ops& ops,
                             const comm::ProcessGroup& shards, const Options& options,
                             bool trains = true);

}  // namespace cohort::learner
