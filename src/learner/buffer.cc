#include "learner/buffer.h"

#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>

namespace cohort::learner {
namespace {

Buffer load_buffer(const policy::ModelFiles& files, const policy::BufferLayout& layout,
                   const policy::Ops& ops, const comm::ProcessGroup& shards) {
  // Weights are widened only on arrival, and what is never read is not kept: a frozen fp32 matrix
  // is held as the decoder rounds it.
  const at::ScalarType stored =
      layout.trains ? policy::master_dtype(ops.precision()) : files.stored_dtype(layout);
  const at::ScalarType read = layout.dtype(ops.precision());
  const at::ScalarType travelling = at::elementSize(stored) < at::elementSize(read) ? stored : read;

  const int64_t size = (layout.size + shards.size() - 1) / shards.size();
  const at::Tensor shard =
      at::zeros({size}, at::device(ops.device()).dtype(layout.trains ? stored : travelling));
  Buffer buffer{layout, size * shards.rank(), shard};
  for (const Piece& piece : buffer.pieces()) {
    files.read(*piece.parameter, piece.first, piece.of(shard));
  }
  if (layout.trains) {
    buffer.value = shard.to(travelling);
    buffer.master = shard;
    buffer.grad = at::zeros_like(shard);
  }
  return buffer;
}

}  // namespace

std::vector<Piece> Buffer::pieces() const {
  std::vector<Piece> all;
  for (const policy::Parameter& parameter : layout.parameters) {
    const int64_t from = std::max(parameter.offset, begin);
    const int64_t to = std::min(parameter.offset + parameter.size(), begin + value.numel());
    if (from < to) all.push_back({&parameter, from - parameter.offset, from - begin, to - from});
  }
  return all;
}

std::vector<Unit> load_units(const policy::ModelFiles& files, const policy::Ops& ops,
                             const comm::ProcessGroup& shards, bool all_frozen) {
  std::vector<Unit> units;
  for (const policy::UnitLayout& layouts : policy::unit_layouts(files.config())) {
    Unit& unit = units.emplace_back();
    for (policy::BufferLayout layout : layouts) {
      layout.trains = layout.trains && !all_frozen;
      unit.push_back(load_buffer(files, layout, ops, shards));
    }
  }
  return units;
}

std::vector<Unit> frozen_copy(std::vector<Unit> units) {
  for (Unit& unit : units) {
    for (Buffer& buffer : unit) {
      if (buffer.trains()) buffer = {buffer.layout, buffer.begin, buffer.value.clone()};
    }
  }
  return units;
}

}  // namespace cohort::learner
